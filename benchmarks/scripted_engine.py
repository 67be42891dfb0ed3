"""A stand-in for the engine core process, which streams fixed tokens and runs no model.

Run as a program, this module is the `rorqual` command with the stand-in in place of the engine core. The stand-in
reads `script.json` in the model's folder, waits for a full batch of sequences, and gives each of them the script's
tokens, one in each step.
"""

import select
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from rorqual.engine import messages
from rorqual.scheduler.messages import EngineCoreOutput, EngineLimits, EngineStats, SchedulerStats, SpecDecodeStats

SCRIPT_NAME = "script.json"
_HEARTBEAT_INTERVAL_S = 1


class Script(msgspec.Struct):
    token_ids: list[int]
    vocab_size: int
    num_seqs: int
    step_s: float  # With 0, the stand-in steps as fast as the server reads.


def play_script(socket_fd: int) -> None:
    """Serves the HTTP process on the other end of the socket, until that process closes it."""
    channel = socket.socket(fileno=socket_fd)
    start = messages.COMMAND_DECODER.decode(messages.receive_frame(channel))
    script = msgspec.json.decode(Path(start.folder.decode(), SCRIPT_NAME).read_bytes(), type=Script)

    load = SchedulerStats(running=0, waiting=0, used_pages=0, total_pages=1, preemptions=0, steps=0)
    stats = EngineStats(load=load, steps={}, indexed={}, speculation=SpecDecodeStats())
    limits = EngineLimits(vocab_size=script.vocab_size, max_model_len=1 << 20, max_logprobs=20, eos_token_ids=())
    channel.sendall(messages.encode_frame(messages.EngineReady(limits, stats)))

    with suppress(EOFError, OSError):
        while True:
            seq_ids = _wait_for_sequences(channel, script.num_seqs)
            start_time = time.monotonic()
            for step, token_id in enumerate(script.token_ids, start=1):
                finish_reason = "length" if step == len(script.token_ids) else None
                outputs = [EngineCoreOutput(seq_id, [token_id], finish_reason) for seq_id in seq_ids]
                frame = messages.encode_frame(messages.EngineCoreOutputs(outputs, stats))
                time.sleep(max(0.0, start_time + step * script.step_s - time.monotonic()))
                channel.sendall(frame)


def _wait_for_sequences(channel: socket.socket, num_seqs: int) -> list[int]:
    """Returns the ids of the next `num_seqs` sequences, and sends heartbeats while it waits for them."""
    seq_ids = []
    while len(seq_ids) < num_seqs:
        readable, _, _ = select.select([channel], [], [], _HEARTBEAT_INTERVAL_S)
        if not readable:
            channel.sendall(messages.encode_frame(messages.Heartbeat()))
            continue
        command = messages.COMMAND_DECODER.decode(messages.receive_frame(channel))
        if isinstance(command, messages.AddRequests):
            seq_ids.extend(command.first_request.seeds)  # The seeds are keyed by sequence id.
    return seq_ids


def main() -> None:
    from unittest.mock import patch

    from rorqual.cli.main import main as rorqual_main

    bootstrap = f"import runpy, sys; runpy.run_path({__file__!r})['play_script'](int(sys.argv[1]))"
    with patch("rorqual.engine.core_process._ENGINE_CORE_BOOTSTRAP", bootstrap):
        sys.exit(rorqual_main())


if __name__ == "__main__":
    main()
