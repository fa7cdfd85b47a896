"""How a loop picks each token: the likeliest one that the model's generation config allows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quantize_cli.drivers.languages import CODES
from quantize_cli.numerics.tensors import Array

_LENGTH_KEYS = ("max_target_positions", "max_position_embeddings", "n_positions", "context_length")


@dataclass(frozen=True)
class Greedy:
    start: int | None = None
    """The token that an encoder-decoder's answer follows."""
    ends: frozenset[int] = frozenset()
    forced: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """The only tokens that may stand at a place, such as Whisper's languages."""
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()
    longest: int = 1 << 30

    def pick(self, logits: Array, place: int) -> int:
        if allowed := self.forced.get(place):
            return allowed[int(logits[list(allowed)].argmax())]
        is_first = place == max(self.forced, default=0) + 1
        banned = [
            x for x in (*self.suppressed, *self.suppressed_first * is_first) if x < len(logits)
        ]
        if banned:
            logits = logits.copy()
            logits[banned] = -np.inf
        return int(logits.argmax())

    def prompt(self) -> list[int]:
        """An encoder-decoder's first tokens, as far as there is no choice."""
        assert self.start is not None
        tokens = [self.start]
        while len(self.forced.get(len(tokens), ())) == 1:
            tokens += self.forced[len(tokens)]
        return tokens


def greedy_from(config: Mapping[str, Any]) -> Greedy:
    """Raises TypeError, ValueError or LookupError for a value that is not what its key means."""
    language, task = config.get("language"), config.get("task")
    # As in transformers, naming either of Whisper's two sets the older key aside.
    places = () if language or task else config.get("forced_decoder_ids") or ()
    forced = {int(place): _tokens(token) for place, token in places}
    if config.get("forced_bos_token_id") is not None:
        forced[1] = _tokens(config["forced_bos_token_id"])
    if config.get("is_multilingual", True) and (languages := config.get("lang_to_id")):
        named = language and _language_token(str(language).lower(), languages)
        forced[1] = _tokens(named or None) or forced.get(1) or _tokens(list(languages.values()))
        forced[2] = forced.get(2) or _tokens(config["task_to_id"][task or "transcribe"])
    plain = _tokens(config.get("no_timestamps_token_id"))
    if plain and plain not in forced.values() and not config.get("return_timestamps"):
        forced[max(forced, default=0) + 1] = plain
    starts = _tokens(config.get("decoder_start_token_id")) or _tokens(config.get("bos_token_id"))
    return Greedy(
        next(iter(starts), None),
        frozenset(_tokens(config.get("eos_token_id"))),
        forced,
        _tokens(config.get("suppress_tokens")),
        _tokens(config.get("begin_suppress_tokens")),
        next((int(config[key]) for key in _LENGTH_KEYS if config.get(key)), Greedy.longest),
    )


def _language_token(language: str, tokens: Mapping[str, int]) -> int:
    token = tokens.get(language) or tokens.get(f"<|{CODES.get(language, language)}|>")
    if token is None:
        raise ValueError(f"the model has no language {language!r}")
    return token


def _tokens(value: Any) -> tuple[int, ...]:
    return () if value is None else tuple(map(int, value if isinstance(value, list) else [value]))
