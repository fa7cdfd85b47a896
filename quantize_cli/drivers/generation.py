"""What all generation loops share. Each kind is a file in `loops/`.

Two models that write freely soon differ, and their logits can then not be compared. So the first
model to answer a sample, the float one, sets its script. Every model is fed that script through its
own cache, for the logits, and also writes on by itself from where it would have left it.
"""

import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import numpy as np
import onnx_ir as ir

from quantize_cli.drivers.decoder import CacheSizes, Decoding
from quantize_cli.drivers.greedy import Greedy
from quantize_cli.drivers.many_calls import Callees, Loop, ManyCalls
from quantize_cli.numerics.tensors import Array, Feed, TensorSpec, hash_feed

CACHED = "decoder_with_past_model"


class Start(NamedTuple):
    state: Decoding
    prompt: Sequence[int]
    fed: Sequence[int] = ()
    """Tokens of the sample that then go through the cache one by one."""


@dataclass(frozen=True, kw_only=True)
class Generation(ManyCalls):
    loop: ClassVar[Loop]
    file_sets: ClassVar[Sequence[Sequence[str]]]
    """The stems that exporters give its files. The first set that is all there wins."""
    feeders: ClassVar[Sequence[str]] = ()
    """The stems of the files that are no decoder."""
    fills: ClassVar[Sequence[str]] = ("input_ids",)
    """The decoder's inputs that this kind makes. The first is required."""
    timed_steps: ClassVar[int | None] = 8

    greedy: Greedy
    decode: Callable[[Sequence[int]], str]
    config: Mapping[str, object] = field(default_factory=dict)
    cache_sizes: CacheSizes = field(default_factory=CacheSizes)
    judges_words: bool = True
    brief: bool = False
    scripts: dict[tuple[str, int], tuple[int, ...]] = field(default_factory=dict)

    @classmethod
    @abstractmethod
    def sample_inputs(cls, parts: Mapping[str, ir.Model]) -> tuple[TensorSpec, ...]:
        """What the data has to fill. The loop makes every other input."""

    @abstractmethod
    def start(self, callees: Callees, sample: Feed) -> Start: ...

    @abstractmethod
    def most_tokens(self, sample: Feed) -> int:
        """To write for this sample."""

    def check_settings(self, label: str) -> None:
        """Raises InputError if the configs leave out something that this kind needs."""

    def briefly(self) -> Self:
        return replace(self, brief=not self.judges_words)

    def decoding(self, callees: Callees) -> Decoding:
        first = next(x for stem, x in callees.items() if stem not in (*self.feeders, CACHED))
        return Decoding(first, callees.get(CACHED, first), self.cache_sizes)

    def answer(self, callees: Callees, sample: Feed) -> Feed:
        state, rows = self.prompted(self.start(callees, sample))
        room = self._room(sample, state)
        script = self.scripts.get(key := (hash_feed(sample), room))
        if script is None:
            steps = list(self._written(state, rows[-1], room))
            own = self.scripts[key] = tuple(token for token, _ in steps)
            rows += [logits for _, logits in steps[1:]]
        else:
            own = self.follow(script, state, rows, room)
        return {"logits": np.concatenate(rows)[None], "text": np.array([self.decode(own)])}

    def exercise(self, callees: Callees, sample: Feed) -> None:
        self.answer(callees, sample)
        if CACHED in callees:
            # The other decoder has seen only the prompt, and a user's may be longer.
            state, prompt, fed = self.start(callees, sample)
            written = next(x for (key, _), x in [*self.scripts.items()] if key == hash_feed(sample))
            state.after([*prompt, *fed, *written[:-1]])

    def timed(self, model: ir.Model | Path, sample: Feed) -> Callable[[], Mapping[str, float]]:
        """Every model takes the same steps, whatever it would have written."""
        callees = self.callees(model, self.open_alone)
        start = self.start(callees, sample)
        steps = (*start.fed, *self.script(start, sample)[:-1]) or start.prompt[-1:]
        steps = steps[: self.timed_steps]

        def job() -> Mapping[str, float]:
            started = time.perf_counter()
            state, prompt, _ = self.start(callees, sample)
            state, _ = state.after(prompt)
            prompted = time.perf_counter()
            for token in steps:
                state, _ = state.after([token])
            each = (time.perf_counter() - prompted) / len(steps)
            return {"prompt": prompted - started, "each token": each}

        return job

    def script(self, start: Start, sample: Feed) -> tuple[int, ...]:
        state, rows = self.prompted(start)
        key = hash_feed(sample), self._room(sample, state)
        if key not in self.scripts:
            self.scripts[key] = tuple(token for token, _ in self._written(state, rows[-1], key[1]))
        return self.scripts[key]

    def prompted(self, start: Start) -> tuple[Decoding, list[Array]]:
        state, rows = start.state, []
        for tokens in (start.prompt, *([token] for token in start.fed)):
            state, logits = state.after(tokens)
            rows.append(logits)
        return state, rows

    def _room(self, sample: Feed, state: Decoding) -> int:
        return min(self.most_tokens(sample), max(self.greedy.longest - state.length, 0))

    def _written(self, state: Decoding, logits: Array, room: int) -> Iterator[tuple[int, Array]]:
        """Each token that the model picks, with the logits that it picked it from."""
        for left in reversed(range(room)):
            token = self.greedy.pick(logits[-1], state.length)
            yield token, logits
            if token in self.greedy.ends or not left:
                return
            state, logits = state.after([token])

    def follow(
        self, script: Sequence[int], state: Decoding, rows: list[Array], room: int
    ) -> tuple[int, ...]:
        """Adds the script's logits to `rows`, and returns the model's own tokens."""
        own = None
        for done, token in enumerate(script):
            if own is None and self.greedy.pick(rows[-1][-1], state.length) != token:
                rest = () if self.brief else self._written(state, rows[-1], room - done)
                own = (*script[:done], *(other for other, _ in rest))
            if done + 1 < len(script):
                state, logits = state.after([token])
                rows.append(logits)
        return tuple(script) if own is None else own
