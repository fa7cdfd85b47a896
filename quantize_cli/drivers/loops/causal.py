"""A language model that continues a text.

One that is too large to hold reads each sample in a single call, block by block. The written file
still takes the same tokens through its cache.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeGuard

import numpy as np
import onnx_ir as ir

from quantize_cli.blocks.cut import is_large
from quantize_cli.blocks.run import by_blocks, time_by_blocks
from quantize_cli.drivers.decoder import decoder_feed
from quantize_cli.drivers.driver import Calls, Opener
from quantize_cli.drivers.generation import CACHED, Generation, Start
from quantize_cli.drivers.many_calls import Callees, Loop
from quantize_cli.drivers.tapping import Pass
from quantize_cli.graph.edit import input_specs
from quantize_cli.numerics.tensors import Array, Feed, TensorSpec, hash_feed
from quantize_cli.runtime.session import Optimize
from quantize_cli.support.lazy import Lazy

_FED_STEPS = 8  # The last tokens of a text, which go through the cache one by one.
_BRIEF_STEPS = 2
_NEW_TOKENS = 16  # What a language model writes after a text. Each costs a call.
_AMPLE_TEXT = 64  # A text this long shows calibration and the search enough without them.
_TIMED_ROUNDS = 3  # Each is a sum over dozens of blocks, and so is steady already.


@dataclass(frozen=True, kw_only=True)
class Causal(Generation):
    loop = Loop("a causal language model", "lm", continues_text=True, trial_samples=(8, 4))
    file_sets = (
        ("model",),
        ("decoder_model_merged",),
        ("decoder_model", CACHED),
        ("decoder_model",),
    )

    scribe: Callable[[], ir.Model] | None = None
    """For a model that goes by blocks, and so cannot write: a copy with rounded weights."""

    @classmethod
    def sample_inputs(cls, parts: Mapping[str, ir.Model]) -> tuple[TensorSpec, ...]:
        return (TensorSpec("input_ids", np.dtype(np.int64), ("batch", "tokens")),)

    @property
    def steps(self) -> int:
        return _NEW_TOKENS

    def start(self, callees: Callees, sample: Feed) -> Start:
        tokens = sample["input_ids"].ravel().tolist()
        split = len(tokens) - min(_BRIEF_STEPS if self.brief else _FED_STEPS, len(tokens) // 2)
        return Start(self.decoding(callees), tokens[:split], tokens[split:])

    def most_tokens(self, sample: Feed) -> int:
        is_ample = (self.brief or self.scribe) and sample["input_ids"].size >= _AMPLE_TEXT
        return 0 if is_ample else _NEW_TOKENS

    def answer(self, callees: Callees, sample: Feed) -> Feed:
        if self.scribe is None:
            return super().answer(callees, sample)
        whole = {"input_ids": self._continued([sample])[0]}
        return {"logits": np.concatenate(self.prompted(self.start(callees, whole))[1])[None]}

    def answerer(self, model: ir.Model | Path, open_session: Opener) -> Callable[[Feed], Feed]:
        if not self._goes_by_blocks(model):
            return super().answerer(model, open_session)
        run = by_blocks(model, open_session)
        return lambda sample: {"logits": run(self._whole_calls(model, [sample])[0])["logits"]}

    def answers(
        self,
        model: ir.Model | Path,
        samples: Sequence[Feed],
        optimize: Optimize = "all",
        label: str | None = None,
    ) -> Iterator[Feed]:
        if not self._goes_by_blocks(model):
            return super().answers(model, samples, optimize, label)
        return self.resumed(model, self._whole_calls(model, samples), optimize, label)

    @property
    def can_resume(self) -> bool:
        return self.scribe is not None

    def resumed(
        self, rest: ir.Model, calls: Sequence[Feed], optimize: Optimize, label: str | None = None
    ) -> Iterator[Feed]:
        run = Pass(calls, self.machine, label, optimize=optimize)
        return filter(None, run.through(rest, {"logits": "logits"}, lambda *given: given[-1]))

    def tapping(
        self,
        model: ir.Model,
        samples: Sequence[Feed],
        label: str,
        batch_size: int = 1,
        optimize: Optimize = "all",
    ) -> Pass:
        if not self._goes_by_blocks(model):
            return super().tapping(model, samples, label, batch_size, optimize)
        return Pass(self._whole_calls(model, samples), self.machine, label, optimize=optimize)

    def first_calls(self, model: ir.Model, samples: Sequence[Feed]) -> list[Calls]:
        if not self._goes_by_blocks(model):
            return super().first_calls(model, samples)
        return [{stem: [call] for stem in self.files} for call in self._whole_calls(model, samples)]

    def timed(self, model: ir.Model | Path, sample: Feed) -> Callable[[], Mapping[str, float]]:
        if not self._goes_by_blocks(model):
            return super().timed(model, sample)
        ids, feed = (
            sample["input_ids"],
            partial(decoder_feed, input_specs(model), {}, self.cache_sizes),
        )
        steps = max(min(_FED_STEPS, ids.size // 2), 1)
        calls = feed(ids[:, : max(ids.size - steps, 1)]), feed(ids[:, -1:], ids.size - 1)
        rounds = itertools.cycle(time_by_blocks(model, self.open_alone, calls, _TIMED_ROUNDS))

        def job() -> Mapping[str, float]:
            prompt, each = next(rounds)
            return {"": prompt + steps * each, "prompt": prompt, "each token": each}

        return job

    def script(self, start: Start, sample: Feed) -> tuple[int, ...]:
        return () if self.scribe else super().script(start, sample)

    def _goes_by_blocks(self, model: ir.Model | Path) -> TypeGuard[ir.Model]:
        return self.scribe is not None and isinstance(model, ir.Model) and is_large(model)

    def _whole_calls(self, model: ir.Model, samples: Sequence[Feed]) -> Sequence[Feed]:
        texts, specs = self._continued(samples), input_specs(model)
        return Lazy(len(texts), lambda i: decoder_feed(specs, {}, self.cache_sizes, texts[i]))

    def _continued(self, samples: Sequence[Feed]) -> list[Array]:
        """The ids of each sample. A short one, such as a question, gets the scribe's answer."""
        assert self.scribe is not None
        keys = [(hash_feed(sample), -1) for sample in samples]
        pairs = zip(keys, samples, strict=True)
        if short := {key: x for key, x in pairs if self.most_tokens(x) and key not in self.scripts}:
            writer = replace(self, scribe=None)
            callees = writer.callees(self.scribe(), self.open_alone)
            for key, sample in short.items():
                self.scripts[key] = writer.script(writer.start(callees, sample), sample)[:-1]
        return [
            np.array([[*sample["input_ids"].ravel(), *self.scripts.get(key, ())]])
            for key, sample in zip(keys, samples, strict=True)
        ]


LOOP = Causal
