"""Checks a request against the model and turns it into sequences. `LLM` and the server both start here."""

import hashlib
import itertools
import logging
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from rorqual.checkpoint.source import read_json
from rorqual.errors import CheckpointError, RequestError
from rorqual.frontend.constraints import ConstraintsBuilder
from rorqual.frontend.output_processor import OutputProcessor, StopConditions
from rorqual.frontend.prompts import Prompt
from rorqual.frontend.sampling_params import SamplingParams
from rorqual.scheduler.messages import EngineLimits, EngineSamplingParams, NewSequence, TokenLogprobs
from rorqual.text.stop_strings import StopStringIndex
from rorqual.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_MIN_TEMPERATURE = 1e-5  # a lower temperature could overflow the logits
_MAX_SALT_LEN = 256  # characters that are sent to the worker as they are


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    params: SamplingParams
    choices: list[OutputProcessor]

    @property
    def prompt_logprobs(self) -> list[TokenLogprobs] | None:
        """The scores of `prompt[1:]`, which arrive with the first choice's first token and hold for every choice."""
        return self.choices[0].prompt_logprobs


class InputProcessor:
    """Safe to share between threads."""

    def __init__(self, limits: EngineLimits, tokenizer: Tokenizer | None, seed: int) -> None:
        self.limits = limits
        self._tokenizer = tokenizer
        self._seed = seed
        self._seq_ids = itertools.count()
        self._eos_token_ids = set(limits.merge_eos_token_ids(tokenizer.eos_token_id if tokenizer else None))
        self._constraints_builder = ConstraintsBuilder(tokenizer, limits.vocab_size, self._eos_token_ids)

    def create_request(
        self, prompt: Prompt, params: SamplingParams, cache_salt: str | None = None, prompt_only: bool = False
    ) -> Request:
        return self.create_requests([prompt], params, cache_salt, prompt_only)[0]

    def create_requests(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams,
        cache_salt: str | None = None,
        prompt_only: bool = False,
        tenant: int = 0,
    ) -> list[Request]:
        """One request for each prompt. They share one checked copy of the parameters, and all that is built from it.

        `max_tokens` shrinks to what the context has room for. A `prompt_only` request has empty replies.
        Different tenants share no cached prefix, since a hit tells its request what another has sent.
        """
        params = replace(params)  # a private copy, checked again in case the caller has changed it
        tokenizer = self._tokenizer if params.detokenize else None
        if params.stop and tokenizer is None:
            raise RequestError("stop strings need a tokenizer and detokenize=True: use stop_token_ids", "stop")
        cache_salt = _normalize_cache_salt(cache_salt)
        if tenant:
            cache_salt = f"\1{tenant}:{cache_salt or ''}"  # No checked salt starts with that character.
        rooms = [(prompt, self._room_after(prompt)) for prompt in prompts]
        shared = self._build_sampling(params)
        grammar = self._constraints_builder.build_grammar(params)
        stops = StopConditions(
            strings=StopStringIndex(params.stop_strings),
            token_ids=frozenset(shared.stop_token_ids),
            requested_token_ids=frozenset(params.stop_token_ids or ()),
        )

        requests = []
        for prompt, room in rooms:
            max_tokens = min(shared.max_tokens, room)
            min_tokens = min(shared.min_tokens, max_tokens)
            guidance = self._constraints_builder.build_for_prompt(prompt.token_ids, params, grammar)
            choices = []
            for index in range(params.n):
                id = next(self._seq_ids)
                source = ("request", params.seed, index) if shared.is_draft_invariant else ("engine", self._seed, id)
                seed = _derive_seed(source)
                sampling = msgspec.structs.replace(shared, seed=seed, max_tokens=max_tokens, min_tokens=min_tokens)
                sequence = NewSequence(id, prompt.token_ids, sampling, cache_salt, guidance)
                choices.append(OutputProcessor(sequence, params, stops, tokenizer, 0 if prompt_only else max_tokens))
            requests.append(Request(prompt, params, choices))
        return requests

    def close(self) -> None:
        """Ends the processes that try grammars."""
        self._constraints_builder.close()

    def _room_after(self, prompt: Prompt) -> int:
        length, most = len(prompt.token_ids), self.limits.max_model_len
        if length == 0:
            raise RequestError("the prompt is empty: it must have at least one token", prompt.error_field)
        if length >= most:
            raise RequestError(
                f"the prompt has {length} tokens, but the maximum context length is {most} tokens, output included",
                prompt.error_field,
            )
        self._check_token_ids(prompt.token_ids, prompt.error_field)
        return most - length

    def _build_sampling(self, params: SamplingParams) -> EngineSamplingParams:
        """Each prompt lowers the limits on tokens to its room, and each choice adds its seed."""
        alternatives, most = {}, min(self.limits.max_logprobs, self.limits.vocab_size)
        for field in ("logprobs", "prompt_logprobs"):
            asked = getattr(params, field)
            alternatives[field] = self.limits.vocab_size if asked == -1 else asked
            if (alternatives[field] or 0) > most:
                raise RequestError(f"{field}={asked} is more than max_logprobs, which is {most}", field)
        self._check_token_ids(params.logit_bias or (), "logit_bias")
        self._check_token_ids(params.stop_token_ids or (), "stop_token_ids")
        stop_token_ids = set(params.stop_token_ids or ()) | (set() if params.ignore_eos else self._eos_token_ids)
        if params.min_tokens and len(stop_token_ids) == self.limits.vocab_size:
            raise RequestError("min_tokens cannot be met when every token is in stop_token_ids", "min_tokens")
        return EngineSamplingParams(
            max_tokens=params.max_tokens or self.limits.max_model_len,
            min_tokens=params.min_tokens,
            is_draft_invariant=params.seed not in (None, -1),
            temperature=params.temperature if params.temperature >= _MIN_TEMPERATURE and params.top_k != 1 else 0.0,
            top_k=params.top_k if 0 < params.top_k < self.limits.vocab_size else 0,
            top_p=params.top_p,
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            logit_bias=params.logit_bias or {},
            stop_token_ids=tuple(sorted(stop_token_ids)),
            logprobs=alternatives["logprobs"],
            prompt_logprobs=alternatives["prompt_logprobs"],
        )

    def _check_token_ids(self, ids: Collection[int], field: str) -> None:
        size = self.limits.vocab_size
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < size:
                raise RequestError(f"{field} holds token id {token}, but the vocabulary is 0 to {size - 1}", field)


def read_sampling_defaults(folder: Path) -> dict[str, Any]:
    """What the model's authors recommend. As in vLLM, it applies wherever the caller says nothing."""
    path = folder / "generation_config.json"
    settings = read_json(path) if path.is_file() else {}
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    defaults = {name: settings[name] for name in names if settings.get(name) is not None}
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise CheckpointError(f"{path}: {error}") from None
    if defaults:
        logger.info("Default sampling, from %s: %s", path.name, defaults)
    return defaults


def _normalize_cache_salt(salt: str | None) -> str | None:
    """A long salt is replaced by its digest, as the worker would otherwise get and hash it for every prompt."""
    if salt is None:
        return None
    if not (isinstance(salt, str) and salt and salt.isprintable()):
        raise RequestError("cache_salt must be printable text, and not empty", "cache_salt")
    if len(salt) <= _MAX_SALT_LEN:
        return salt
    return "\0" + hashlib.sha256(salt.encode()).hexdigest()  # no caller's salt has that first character


def _derive_seed(source: tuple[str, int | None, int]) -> int:
    """Hashed, so that the second choice of seed 0 is not the first choice of seed 1."""
    return int.from_bytes(hashlib.blake2b(repr(source).encode(), digest_size=8).digest()) >> 1
