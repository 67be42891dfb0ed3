"""The step function: prepare, forward, verify, commit, draft. It never waits for a GPU, so a CUDA graph can wrap it.

Plain decoding is the case of no drafts.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rorqual.batch.batch import Batch, Outline
from rorqual.kv_cache.cache import Arena
from rorqual.models.interface import Drafter, Model
from rorqual.ops.sampling import NO_TOKEN, commit, sample, sample_drafts
from rorqual.parallel.group import Group
from rorqual.runner.inputs import UPCOMING, Draws, Feed
from rorqual.runner.states import Rows


class Outputs(NamedTuple):
    states: Tensor | None  # by token; a decode's graphs do not keep them
    logits: Tensor  # by draw
    tokens: Tensor  # by draw; negative unless accepted


@dataclass(frozen=True)
class Step:
    model: Model
    drafter: Drafter | None
    arena: Arena
    rows: Rows
    context: Group

    def __call__(self, feed: Feed[Tensor], draws: Draws[Tensor], outline: Outline, fetched: Tensor | None) -> Outputs:
        return self.conclude(self.forward(feed, outline, fetched), draws)

    def forward(self, feed: Feed[Tensor], outline: Outline, fetched: Tensor | None) -> Tensor:
        """Returns the states."""
        lengths, upcoming = self.rows.sampler.lengths, self.rows.sampler.upcoming
        token_ids = upcoming.flatten().index_select(0, feed.slots).where(feed.token_ids == UPCOMING, feed.token_ids)
        positions = (lengths.index_select(0, feed.rows) + feed.before).masked_fill_(token_ids < 0, -1)
        shared = {name: getattr(feed, name) for name in Feed._fields[3:]}
        batch = self._batch(outline, fetched, token_ids=token_ids.clamp_min_(0), positions=positions, **shared)
        hidden = self.model.forward(batch.part(self.context), self.drafter.taps if self.drafter else ())
        if self.drafter:
            self.drafter.observe(hidden, batch)
        lengths.index_add_(0, feed.rows, feed.advances)
        return hidden.states

    def conclude(self, states: Tensor, draws: Draws[Tensor]) -> Outputs:
        if not len(draws.rows):
            return Outputs(states, states[:0], draws.rows)
        drawing = states.index_select(0, draws.tokens)
        logits = self.model.logits(drawing)
        tokens = sample(logits, draws.rows, draws.depths, self.rows.sampler)
        last = commit(tokens, draws.chunk_rows, draws.starts, self.rows.sampler)
        if self.drafter:
            self.draft(drawing.index_select(0, last), draws.chunk_rows)
        return Outputs(states, logits, tokens)

    def draft(self, states: Tensor, rows: Tensor) -> None:
        """Sets the tokens that these rows feed next. Beyond a row's limit they are padding.

        So a row that has finished, unknown to the host, needs no page for its next step.
        """
        assert self.drafter is not None
        sampler, counting = self.rows.sampler, self.rows.counting
        lengths, limits = sampler.lengths.index_select(0, rows), self.rows.limits.index_select(0, rows)
        sampled, zeros = sampler.upcoming[:, 0].index_select(0, rows).clamp_min_(0), torch.zeros_like(rows)
        batch = self._batch(
            Outline(self.arena.max_length, 1, decoding=True),
            None,
            token_ids=sampled,
            positions=lengths.where(lengths <= limits, -1),
            rows=rows,
            origins=counting[: len(rows)],
            tile_of=counting[: len(rows)],
            tile_starts=counting[: len(rows) + 1],
            **dict.fromkeys(("before", "after", "floors", "needed", "replayed", "next_ids"), zeros),
        )
        drafts = self.drafter.propose(states, batch, lambda logits, depth: sample_drafts(logits, rows, depth, sampler))
        within = counting[: 1 + self.rows.drafts] < (limits - lengths)[:, None]
        sampler.upcoming[rows] = torch.cat((sampled[:, None], drafts), 1).where(within, NO_TOKEN)

    def _batch(self, outline: Outline, fetched: Tensor | None, **by_token: Any) -> Batch:
        pages, table, workspace = self.arena.pages, self.arena.page_table, self.arena.workspace
        return Batch(**by_token, fetched=fetched, outline=outline, pages=pages, page_table=table, workspace=workspace)
