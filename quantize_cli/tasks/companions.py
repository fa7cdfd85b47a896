"""What a model's metadata, and the files beside it, say about how its answers are read."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from quantize_cli.data.formats.alphabet import read_alphabet, symbols_in
from quantize_cli.data.formats.user_code import load_function, running
from quantize_cli.data.preprocess.embedder import embedder_of
from quantize_cli.data.sample import Context
from quantize_cli.numerics.tensors import Feed
from quantize_cli.recipe.options import TaskOptions
from quantize_cli.recipe.task_names import LAYOUTS
from quantize_cli.tasks.task import TaskSetup

_ALPHABETS = ("vocab.json", "tokens.txt")


def setup_from(context: Context, options: TaskOptions, metadata: Mapping[str, str]) -> TaskSetup:
    @functools.cache
    def alphabet() -> Sequence[str]:
        if options.alphabet is None and "character" in metadata:
            return symbols_in(metadata["character"], "The model's metadata")
        paths = options.alphabet, context.tokenizer_file(), *map(context.beside_model, _ALPHABETS)
        path = next(filter(None, paths), None)
        return read_alphabet(path, context) if path else ()

    return TaskSetup(
        metadata=metadata,
        config=context.config("config.json"),
        embedder=embedder_of(context),
        has_towers=context.has_towers,
        alphabet=alphabet,
        decode=_decoder(options.decode),
        bgr=context.options.bgr,
        loop=context.loop,
    )


def _decoder(given: str | Callable[..., object] | None) -> str | Callable[[Feed, Feed], Any] | None:
    if given is None or (isinstance(given, str) and given in LAYOUTS):
        return given
    function = load_function(given) if isinstance(given, str) else given
    parameters = inspect.signature(function).parameters.values()
    takes_inputs = sum(x.default is inspect.Parameter.empty for x in parameters) > 1

    def decode(outputs: Feed, inputs: Feed) -> Any:
        copies = {name: values.copy() for name, values in outputs.items()}  # Many decode in place.
        with running(given if isinstance(given, str) else "The decode function"):
            return function(copies, inputs) if takes_inputs else function(copies)

    return decode
