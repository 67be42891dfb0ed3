"""Moves tokens between the sequences' state on the device and the batches of the model and the drafter."""

from rorqual.ops.step_tokens.reference import (
    TOKEN_ON_DEVICE,
    DraftChunks,
    advance_sequences,
    build_draft_chunks,
    store_drafts,
)

__all__ = ["TOKEN_ON_DEVICE", "DraftChunks", "advance_sequences", "build_draft_chunks", "store_drafts"]
