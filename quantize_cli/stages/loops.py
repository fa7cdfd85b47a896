"""The driver for a job of many calls: a folder's generation loop, or the user's function."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from quantize_cli.data.formats.user_code import line_in, load_function, running
from quantize_cli.data.preprocess.configs import model_settings, named_architecture
from quantize_cli.data.preprocess.tokenizer import Tokenizer
from quantize_cli.data.sample import Context, is_embedder
from quantize_cli.drivers.decoder import CacheSizes, cache_windows, is_cache, unknown_inputs
from quantize_cli.drivers.generation import Generation
from quantize_cli.drivers.greedy import greedy_from
from quantize_cli.drivers.loops import all_loops
from quantize_cli.drivers.user_function import SAMPLE, UserFunction
from quantize_cli.errors import InputError
from quantize_cli.folder.layouts import TOWER_FILES, no_known_loop, onnx_files
from quantize_cli.folder.source import FolderSource
from quantize_cli.graph.edit import input_specs, name_of
from quantize_cli.graph.load import Source
from quantize_cli.graph.parts import parts_of
from quantize_cli.numerics.tensors import TensorSpec
from quantize_cli.runtime.session import Machine, RunError
from quantize_cli.support.files import read_config

_CAUSAL = ("ForCausalLM", "LMHeadModel")
USERS_INPUTS = (TensorSpec(SAMPLE, np.dtype(object), (1,)),)


def loop_of(source: Source) -> type[Generation] | None:
    """None for a model of one call. Raises InputError for a folder that is neither."""
    if not isinstance(source, FolderSource) or tuple(source.parts) == TOWER_FILES:
        return None
    models = models_of(source)
    kind = next(x for x in all_loops() if set(x.feeders) < models.keys())
    decoders = [model for stem, model in models.items() if stem not in kind.feeders]
    inputs = dict.fromkeys(spec.name for x in decoders for spec in input_specs(x))
    outputs = {name_of(value) for x in decoders for value in x.graph.outputs}
    continues = any(map(is_cache, inputs)) or _names_causal(source.path)
    if len(models) == 1 and (is_embedder(source.path) or not continues):
        return None
    unknown = [name for name in unknown_inputs(inputs, outputs) if name not in kind.fills]
    if unknown or "logits" not in outputs or kind.fills[0] not in inputs:
        turns = f"does not turn {kind.fills[0]} into logits"
        lack = f"takes {', '.join(unknown[:4])}" if unknown else turns
        cause = f"its decoder {lack}, unlike any loop that quantize knows"
        raise no_known_loop(source.path, onnx_files(source.path), cause)
    return kind


def models_of(source: Source) -> dict[str, ir.Model]:
    return dict(zip(files_of(source), parts_of(source.model).values(), strict=True))


def generation_driver(
    kind: type[Generation], source: Source, context: Context, machine: Machine
) -> Generation:
    config = model_settings(context) | context.config("generation_config.json")
    try:
        greedy = greedy_from(config)
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise InputError(
            f"{source.label}: its configs hold a generation setting that cannot be read "
            f"({error}). Copy config.json and generation_config.json from the export again."
        ) from error
    driver = kind(
        machine,
        files=files_of(source),
        greedy=greedy,
        decode=_detokenizer(context),
        config=config,
        cache_sizes=cache_sizes_of(source, context),
    )
    driver.check_settings(source.label)
    return driver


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
    config = model_settings(context)
    sizes = [config.get(key) for key in ("head_size", "head_dim")]
    width, heads = config.get("hidden_size"), config.get("num_attention_heads")
    if isinstance(width, int) and isinstance(heads, int) and heads:
        sizes.append(width // heads)
    head = next((size for size in sizes if isinstance(size, int)), None)
    return CacheSizes(head, cache_windows(source.model))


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
