"""Makes grammar bitmasks late on demand, whatever the machine's speed."""

from msgspec.structs import replace


def make_bitmasks_late(core, is_late):
    """Withholds a decode's bitmasks whenever `is_late()`, and returns a list that receives that sequence's id."""
    manager = core.structured_output_manager
    original_collect = manager.collect_bitmasks
    late_seq_ids = []

    def is_decoding(seq_id):
        seq = core.scheduler.sequences.get(seq_id)
        return seq is not None and seq.num_tokens > seq.prefill_end

    def collect_bitmasks(constrained_seqs):
        late_seqs = {idx: seq_id for idx, seq_id in constrained_seqs.items() if is_decoding(seq_id) and is_late()}
        late_seq_ids.extend(late_seqs.values())
        bitmasks = original_collect({idx: seq_id for idx, seq_id in constrained_seqs.items() if idx not in late_seqs})
        return replace(bitmasks, late_seq_indices=[*bitmasks.late_seq_indices, *late_seqs])

    manager.collect_bitmasks = collect_bitmasks
    return late_seq_ids
