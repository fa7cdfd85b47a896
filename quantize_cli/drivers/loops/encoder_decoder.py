"""An encoder that reads the sample once, and a decoder that writes about it."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantize_cli.drivers.generation import CACHED, Generation, Start
from quantize_cli.drivers.many_calls import Callees, Loop
from quantize_cli.errors import InputError
from quantize_cli.graph.edit import computed_from, input_specs
from quantize_cli.numerics.tensors import Feed, TensorSpec

_ENCODER = "encoder_model"
_LONGEST_ANSWER = 224  # Whisper's own limit for one window.
_LEAST_ANSWER = 32


class EncoderDecoder(Generation):
    loop = Loop("an encoder with a decoder", "generate")
    # Loaders too prefer a merged decoder.
    file_sets = (
        (_ENCODER, "decoder_model_merged"),
        (_ENCODER, "decoder_model", CACHED),
        (_ENCODER, "decoder_model"),
    )
    feeders = (_ENCODER,)
    fills = ("input_ids", "encoder_hidden_states", "encoder_attention_mask")
    timed_steps = None

    def check_settings(self, label: str) -> None:
        if self.greedy.start is None:
            raise InputError(
                f"{label}: no decoder_start_token_id says how an answer begins. Put the "
                "model's generation_config.json or config.json into the folder."
            )

    @classmethod
    def sample_inputs(cls, parts: Mapping[str, ir.Model]) -> tuple[TensorSpec, ...]:
        return input_specs(parts[_ENCODER])

    def token_by_token(self, model: ir.Model) -> frozenset[str]:
        ids = {f"{stem}/input_ids" for stem in self.files if stem != _ENCODER}
        return computed_from(model, (x for x in model.graph.inputs if x.name in ids))

    def start(self, callees: Callees, sample: Feed) -> Start:
        encoder = callees[_ENCODER]
        (states,) = encoder.run(sample, encoder.outputs[:1]).values()
        mask = sample.get("attention_mask", np.ones(states.shape[:2]))
        encoded = {"encoder_hidden_states": states, "encoder_attention_mask": mask}
        return Start(
            replace(self.decoding(callees), beside=lambda _: encoded), self.greedy.prompt()
        )

    def most_tokens(self, sample: Feed) -> int:
        read = sample["input_ids"].size if "input_ids" in sample else _LONGEST_ANSWER
        return min(max(2 * read, _LEAST_ANSWER), _LONGEST_ANSWER)


LOOP = EncoderDecoder
