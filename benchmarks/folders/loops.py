"""Greedy generation on plain onnxruntime sessions."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.jobs.job import session
from quantize_cli.numerics.tensors import Array, Feed


def model_file(folder: Path, *stems: str) -> Path:
    return next(x for stem in stems for x in sorted(folder.rglob(f"{stem}.onnx")))


class Decoder:
    def __init__(self, folder: Path, head_size: int = 64) -> None:
        self.loaded = session(model_file(folder, "decoder_model_merged", "model"))
        self.inputs = [x.name for x in self.loaded.get_inputs()]
        self.empty = {
            x.name: np.zeros((1, x.shape[1], 0, head_size), "f2" if "16" in x.type else "f4")
            for x in self.loaded.get_inputs()
            if x.name.startswith("past")
        }

    def step(self, tokens: Sequence[int], state: Feed, seen: int) -> tuple[Array, Feed]:
        """The logits of `tokens`, which follow `seen` others, and the next state."""
        known = self.empty | state
        known |= {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, seen + len(tokens)), np.int64),
            "position_ids": np.arange(seen, seen + len(tokens))[None],
            "cache_position": np.arange(seen, seen + len(tokens)),
            "use_cache_branch": np.array([seen > 0]),
        }
        pasts = [name for name in self.empty if not (seen and ".encoder." in name)]
        presents = [name.replace("past_key_values", "present") for name in pasts]
        logits, *cache = self.loaded.run(["logits", *presents], {n: known[n] for n in self.inputs})
        return logits[0], state | dict(zip(pasts, cache, strict=True))

    def fed(self, tokens: Sequence[int], at_once: int) -> Array:
        """The logits of every token. Those after `at_once` go through the cache one by one."""
        logits, state = self.step(tokens[:at_once], {}, 0)
        rows = [logits]
        for seen in range(at_once, len(tokens)):
            logits, state = self.step(tokens[seen : seen + 1], state, seen)
            rows.append(logits)
        return np.concatenate(rows)


class EncoderDecoder:
    def __init__(self, folder: Path) -> None:
        self.encoder, self.decoder = session(model_file(folder, "encoder_model")), Decoder(folder)

    def generate(
        self,
        feed: Feed,
        prompt: Sequence[int],
        end: int,
        banned: Sequence[int] = (),
        most: int = 128,
        script: Sequence[int] = (),
    ) -> list[int]:
        """With a `script`, it takes those tokens, so that two models do equal work."""
        (states,) = self.encoder.run([self.encoder.get_outputs()[0].name], feed)
        state = {"encoder_hidden_states": states}
        state["encoder_attention_mask"] = feed.get("attention_mask", np.zeros(0))
        tokens, seen = list(prompt), 0
        for place in range(len(script) or most):
            logits, state = self.decoder.step(tokens[seen:], state, seen)
            logits[-1, list(banned)] = -np.inf
            seen = len(tokens)
            tokens.append(script[place] if script else int(logits[-1].argmax()))
            if tokens[-1] == end:
                break
        return tokens[len(prompt) :]
