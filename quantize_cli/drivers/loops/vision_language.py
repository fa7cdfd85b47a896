"""A vision encoder, a table of tokens, and a decoder that reads the vectors of both."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantize_cli.drivers.decoder import Decoding
from quantize_cli.drivers.generation import Generation, Start
from quantize_cli.drivers.many_calls import Callees, Loop
from quantize_cli.errors import InputError
from quantize_cli.graph.edit import input_specs
from quantize_cli.numerics.tensors import Array, Feed, TensorSpec

VISION, EMBEDDING = "vision_encoder", "embed_tokens"
_NEW_TOKENS = 48
_PLACEHOLDER_KEYS = ("image_token_id", "image_token_index")


def placeholder_in(config: Mapping[str, object]) -> int | None:
    """The token whose vector a picture's features replace."""
    return next((x for key in _PLACEHOLDER_KEYS if isinstance(x := config.get(key), int)), None)


class VisionLanguage(Generation):
    loop = Loop("a vision-language model", "lm", samples=48, trial_samples=(10, 3))
    file_sets = ((VISION, EMBEDDING, "decoder_model_merged"), (VISION, EMBEDDING, "decoder_model"))
    feeders = (VISION, EMBEDDING)
    fills = ("inputs_embeds", "input_ids")
    timed_steps = 16

    def check_settings(self, label: str) -> None:
        if placeholder_in(self.config) is None:
            raise InputError(
                f"{label}: no image_token_id says where a picture goes in the prompt. Put the "
                "model's config.json into the folder."
            )

    @classmethod
    def sample_inputs(cls, parts: Mapping[str, ir.Model]) -> tuple[TensorSpec, ...]:
        ids = TensorSpec("input_ids", np.dtype(np.int64), ("batch", "tokens"))
        return (*input_specs(parts[VISION]), ids)

    @property
    def steps(self) -> int:
        return _NEW_TOKENS

    def start(self, callees: Callees, sample: Feed) -> Start:
        vision, table, ids = callees[VISION], callees[EMBEDDING], sample["input_ids"].ravel()
        placeholder = placeholder_in(self.config)
        pictures = {x.name: sample[x.name] for x in vision.session.inputs}
        (seen,) = vision.run(pictures, vision.outputs[:1]).values()
        features, marked = seen.reshape(-1, seen.shape[-1]), ids == placeholder
        if not marked.any() or len(features) % marked.sum():
            raise InputError(
                f"a sample's pictures give {len(features)} features, which its {marked.sum()} "
                f"image tokens (id {placeholder}) cannot share evenly. Give each picture one."
            )
        prompt = ids.repeat(np.where(marked, len(features) // marked.sum(), 1))

        def embedded(some: Array) -> Feed:
            """Only the prompt has pictures, whatever tokens the model writes after it."""
            has_prompt = np.array_equal(some[0, : len(prompt)], prompt)
            # onnxruntime-genai's file puts the features in by itself.
            given = {"input_ids": some, "image_features": features[: len(features) * has_prompt]}
            feed = {x.name: _fitted(given[x.name], x) for x in table.session.inputs}
            (vectors,) = table.run(feed, table.outputs[:1]).values()
            if has_prompt and "image_features" not in feed:
                vectors[0, np.flatnonzero(prompt == placeholder)] = features
            return {"inputs_embeds": vectors}

        return Start(replace(self.decoding(callees), beside=embedded), prompt.tolist())

    def prompted(self, start: Start) -> tuple[Decoding, list[Array]]:
        """Only the answer counts: nobody reads what a model predicts within a picture."""
        state, (logits,) = super().prompted(start)
        return state, [logits[-1:]]

    def most_tokens(self, sample: Feed) -> int:
        return _NEW_TOKENS

    def follow(
        self, script: Sequence[int], state: Decoding, rows: list[Array], room: int
    ) -> tuple[int, ...]:
        if not self.brief or len(script) < 2:
            return super().follow(script, state, rows, room)
        rows.append(state.after(script[:-1])[1])
        return tuple(script)


def _fitted(values: Array, spec: TensorSpec) -> Array:
    added = len(spec.shape or ()) - values.ndim
    return np.asarray(values[(None,) * added], spec.dtype)


LOOP = VisionLanguage
