"""A generation loop: a causal language model, or an encoder with its decoder.

Two models that write freely soon differ, and their logits can then not be compared. So the first
model to answer a sample, the float one, sets its script. Every model is fed that script through its
own cache, for the logits, and also writes on by itself from where it would have left it.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import onnx_ir as ir

from quantize_cli.drivers.decoder import CacheSizes, Decoding
from quantize_cli.drivers.greedy import Greedy
from quantize_cli.drivers.many_calls import Callees, ManyCalls
from quantize_cli.graph.edit import computed_from
from quantize_cli.numerics.tensors import Array, Feed, hash_feed
from quantize_cli.runtime.session import Session

ENCODER = "encoder_model"
_CACHED = "decoder_with_past_model"

_FED_STEPS = 8  # The last tokens of a text, which go through the cache one by one.
_BRIEF_STEPS = 2
_NEW_TOKENS = 16  # What a language model writes after a text. Each costs a call.
_AMPLE_TEXT = 64  # A text this long shows calibration and the search enough without them.
_LONGEST_ANSWER = 224  # Whisper's own limit for one window.
_LEAST_ANSWER = 32


@dataclass(frozen=True, kw_only=True)
class Generation(ManyCalls):
    greedy: Greedy
    decode: Callable[[Sequence[int]], str]
    cache_sizes: CacheSizes = field(default_factory=CacheSizes)
    judges_words: bool = True
    brief: bool = False
    scripts: dict[tuple[str, int], tuple[int, ...]] = field(default_factory=dict)

    def briefly(self) -> Self:
        return replace(self, brief=not self.judges_words)

    def token_by_token(self, model: ir.Model) -> frozenset[str]:
        """A language model reads its prompt with the same nodes. Here the encoder does that."""
        if ENCODER not in self.files:
            return frozenset()
        ids = {f"{stem}/input_ids" for stem in self.files if stem != ENCODER}
        return computed_from(model, (x for x in model.graph.inputs if x.name in ids))

    @property
    def steps(self) -> int:
        return 0 if ENCODER in self.files else _NEW_TOKENS

    def answer(self, callees: Callees, sample: Feed) -> Feed:
        state, rows = self._prompted(callees, sample)
        room = self._room(sample, state)
        script = self.scripts.get(key := (hash_feed(sample), room))
        if script is None:
            steps = list(self._written(state, rows[-1], room))
            own = self.scripts[key] = tuple(token for token, _ in steps)
            rows += [logits for _, logits in steps[1:]]
        else:
            own = self._follow(script, state, rows, room)
        return {"logits": np.concatenate(rows)[None], "text": np.array([self.decode(own)])}

    def exercise(self, callees: Callees, sample: Feed) -> None:
        self.answer(callees, sample)
        if _CACHED in callees:
            # The other decoder has seen only the prompt, and a user's may be longer.
            state = self._start(callees, sample)
            prompt, fed = self._given(sample)
            written = next(x for (key, _), x in [*self.scripts.items()] if key == hash_feed(sample))
            state.after([*prompt, *fed, *written[:-1]])

    def timed(self, model: ir.Model | Path, sample: Feed) -> Callable[[], Mapping[str, float]]:
        """Every model takes the same steps, whatever it would have written."""
        callees = self.callees(model, lambda part: Session(part, self.machine))
        state, rows = self._prompted(callees, sample)
        key = hash_feed(sample), self._room(sample, state)
        if key not in self.scripts:
            self.scripts[key] = tuple(token for token, _ in self._written(state, rows[-1], key[1]))
        prompt, fed = self._given(sample)
        steps = (*fed, *self.scripts[key][:-1]) or prompt[-1:]
        steps = steps if ENCODER in self.files else steps[:_FED_STEPS]

        def job() -> Mapping[str, float]:
            started = time.perf_counter()
            state, _ = self._start(callees, sample).after(prompt)
            prompted = time.perf_counter()
            for token in steps:
                state, _ = state.after([token])
            each = (time.perf_counter() - prompted) / len(steps)
            return {"prompt": prompted - started, "each token": each}

        return job

    def _given(self, sample: Feed) -> tuple[list[int], list[int]]:
        """The tokens of the first call, and those that are then fed one by one."""
        if ENCODER in self.files:
            return self.greedy.prompt(), []
        tokens = sample["input_ids"].ravel().tolist()
        split = len(tokens) - min(_BRIEF_STEPS if self.brief else _FED_STEPS, len(tokens) // 2)
        return tokens[:split], tokens[split:]

    def _start(self, callees: Callees, sample: Feed) -> Decoding:
        encoded = {}
        if encoder := callees.get(ENCODER):
            (states,) = encoder.run(sample, encoder.outputs[:1]).values()
            mask = sample.get("attention_mask", np.ones(states.shape[:2]))
            encoded = {"encoder_hidden_states": states, "encoder_attention_mask": mask}
        first = next(x for stem, x in callees.items() if stem not in (ENCODER, _CACHED))
        return Decoding(first, callees.get(_CACHED, first), encoded, self.cache_sizes)

    def _prompted(self, callees: Callees, sample: Feed) -> tuple[Decoding, list[Array]]:
        state, rows = self._start(callees, sample), []
        prompt, fed = self._given(sample)
        for tokens in (prompt, *([token] for token in fed)):
            state, logits = state.after(tokens)
            rows.append(logits)
        return state, rows

    def _room(self, sample: Feed, state: Decoding) -> int:
        """The most tokens to write."""
        left = max(self.greedy.longest - len(state.tokens), 0)
        if ENCODER not in self.files:
            return 0 if self.brief and len(state.tokens) >= _AMPLE_TEXT else min(_NEW_TOKENS, left)
        read = sample["input_ids"].size if "input_ids" in sample else _LONGEST_ANSWER
        return min(max(2 * read, _LEAST_ANSWER), _LONGEST_ANSWER, left)

    def _written(self, state: Decoding, logits: Array, room: int) -> Iterator[tuple[int, Array]]:
        """Each token that the model picks, with the logits that it picked it from."""
        for left in reversed(range(room)):
            token = self.greedy.pick(logits[-1], len(state.tokens))
            yield token, logits
            if token in self.greedy.ends or not left:
                return
            state, logits = state.after([token])

    def _follow(
        self, script: Sequence[int], state: Decoding, rows: list[Array], room: int
    ) -> tuple[int, ...]:
        """Adds the script's logits to `rows`, and returns the model's own tokens."""
        own = None
        for done, token in enumerate(script):
            if own is None and self.greedy.pick(rows[-1][-1], len(state.tokens)) != token:
                rest = () if self.brief else self._written(state, rows[-1], room - done)
                own = (*script[:done], *(other for other, _ in rest))
            if done + 1 < len(script):
                state, logits = state.after([token])
                rows.append(logits)
        return tuple(script) if own is None else own
