"""The driver for a job of many calls: a folder's generation loop, or the user's function."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quantize_cli.data.formats.user_code import line_in, load_function, running
from quantize_cli.data.preprocess.configs import named_architecture
from quantize_cli.data.preprocess.tokenizer import Tokenizer
from quantize_cli.data.sample import Context, Loop, is_embedder
from quantize_cli.drivers.decoder import CacheSizes, cache_windows, is_cache, unknown_inputs
from quantize_cli.drivers.generation import ENCODER, Generation
from quantize_cli.drivers.greedy import greedy_from
from quantize_cli.drivers.user_function import SAMPLE, UserFunction
from quantize_cli.errors import InputError
from quantize_cli.folder.layouts import GENAI_CONFIG, TOWER_FILES, no_known_loop, onnx_files
from quantize_cli.folder.source import FolderSource
from quantize_cli.graph.edit import input_specs, name_of
from quantize_cli.graph.load import Source
from quantize_cli.graph.parts import parts_of
from quantize_cli.numerics.tensors import TensorSpec
from quantize_cli.runtime.session import Machine, RunError
from quantize_cli.support.files import read_config

_TOKENS = (TensorSpec("input_ids", np.dtype(np.int64), ("batch", "tokens")),)
_CAUSAL = ("ForCausalLM", "LMHeadModel")


def loop_of(source: Source) -> Loop | None:
    """None for a model of one call. Raises InputError for a folder that is neither."""
    if not isinstance(source, FolderSource) or tuple(source.parts) == TOWER_FILES:
        return None
    models = dict(zip(source.parts, parts_of(source.model).values(), strict=True))
    decoders = [model for stem, model in models.items() if stem != ENCODER]
    inputs = dict.fromkeys(spec.name for x in decoders for spec in input_specs(x))
    outputs = {name_of(value) for x in decoders for value in x.graph.outputs}
    continues = any(map(is_cache, inputs)) or _names_causal(source.path)
    if len(models) == 1 and (is_embedder(source.path) or not continues):
        return None
    unknown = unknown_inputs(inputs, outputs)
    if ENCODER not in models:
        unknown += [name for name in inputs if name.startswith("encoder_")]
    if unknown or "logits" not in outputs or "input_ids" not in inputs:
        lack = (
            f"takes {', '.join(unknown[:4])}" if unknown else "does not turn input_ids into logits"
        )
        cause = f"its decoder {lack}, unlike any loop that quantize knows"
        raise no_known_loop(source.path, onnx_files(source.path), cause)
    return "encoder-decoder" if ENCODER in models else "causal"


def sample_inputs(source: Source, loop: Loop) -> tuple[TensorSpec, ...]:
    """What the data has to fill. The loop makes every other input."""
    if loop == "encoder-decoder":
        return input_specs(parts_of(source.model)[ENCODER])
    return _TOKENS if loop == "causal" else (TensorSpec(SAMPLE, np.dtype(object), (1,)),)


def generation_driver(source: Source, context: Context, machine: Machine) -> Generation:
    config = _model_settings(context) | context.config("generation_config.json")
    try:
        greedy = greedy_from(config)
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise InputError(
            f"{source.label}: its configs hold a generation setting that cannot be read "
            f"({error}). Copy config.json and generation_config.json from the export again."
        ) from error
    if context.loop == "encoder-decoder" and greedy.start is None:
        raise InputError(
            f"{source.label}: no decoder_start_token_id says how an answer begins. Put the "
            "model's generation_config.json or config.json into the folder."
        )
    return Generation(
        machine,
        files=files_of(source),
        greedy=greedy,
        decode=_detokenizer(context),
        cache_sizes=cache_sizes_of(source, context),
    )


def user_driver(
    source: Source, given: str | Callable[..., object], machine: Machine
) -> UserFunction:
    function = load_function(given) if isinstance(given, str) else given
    label = given if isinstance(given, str) else "The driver"

    def guarded(models: Mapping[str, object], sample: str) -> object:
        try:
            with running(label):
                return function(models, sample)
        except RunError as error:  # Whether the feed or the model is at fault, the caller knows.
            raise RunError(f"{error} The call came from {label}{line_in(error, label)}.") from error

    return UserFunction(machine, files=files_of(source), function=guarded, label=label)


def cache_sizes_of(source: Source, context: Context) -> CacheSizes:
    config = _model_settings(context)
    sizes = [config.get(key) for key in ("head_size", "head_dim")]
    width, heads = config.get("hidden_size"), config.get("num_attention_heads")
    if isinstance(width, int) and isinstance(heads, int) and heads:
        sizes.append(width // heads)
    head = next((size for size in sizes if isinstance(size, int)), None)
    return CacheSizes(head, cache_windows(source.model))


def _model_settings(context: Context) -> dict[str, Any]:
    """From both kinds of config, with the decoder's own settings at the top level."""
    settings: dict[str, Any] = {}
    for config in (context.config("config.json"), context.config(GENAI_CONFIG).get("model")):
        for section in (config.get("decoder"), config) if isinstance(config, dict) else ():
            if isinstance(section, dict):
                settings |= {key: value for key, value in section.items() if value is not None}
    return settings


def _names_causal(folder: Path) -> bool:
    config = read_config(folder / "config.json") if (folder / "config.json").is_file() else {}
    return named_architecture(config, *_CAUSAL) is not None


def files_of(source: Source) -> dict[str, Path]:
    if isinstance(source, FolderSource):
        return {stem: part.file for stem, part in source.parts.items()}
    file = Path(source.path.name if source.path else "model.onnx")
    return {file.stem: file}


def _detokenizer(context: Context) -> Callable[[Sequence[int]], str]:
    if path := context.tokenizer_file():
        context.used.add("tokenizer")
        return Tokenizer(path).text
    context.notes.append("With no tokenizer.json, each generated token counts as a word.")
    return lambda tokens: " ".join(map(str, tokens))
