"""From a transformer's token vectors to a text's embedding, as sentence-transformers goes on."""

import math
import string
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from quantize_cli.data.preprocess.embedder import Module
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array
from quantize_cli.support.files import import_extra, read_limited, reading
from quantize_cli.tasks.task import TaskSetup
from quantize_cli.tasks.tokens import pieces, unframed

Step = Callable[[Array], Array]
_MOST_BYTES = 1 << 30
_WEIGHTS = "model.safetensors"
_TYPES = {"F32": ir.DataType.FLOAT, "F16": ir.DataType.FLOAT16, "BF16": ir.DataType.BFLOAT16}
_POOLINGS: Mapping[str, Callable[[Array, Array], Array]] = {
    "cls": lambda tokens, _: tokens[0],
    "mean": lambda tokens, _: tokens.mean(axis=0),
    "max": lambda tokens, _: tokens.max(axis=0),
    "mean_sqrt_len": lambda tokens, _: tokens.sum(axis=0) / np.sqrt(len(tokens)),
    "weightedmean": lambda tokens, places: np.average(tokens, 0, places + 1),
    "lasttoken": lambda tokens, _: tokens[-1],
}
_ACTIVATIONS: Mapping[str, Step] = {
    "Identity": np.asarray,
    "Tanh": np.tanh,
    "ReLU": partial(np.maximum, 0),
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "GELU": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
}


class Modules:
    """Turns one text's [tokens, width] into one vector or, for ColBERT, one for each token."""

    def __init__(self, setup: TaskSetup, width: int) -> None:
        self._setup, modules = setup, setup.embedder.modules
        pooling = next((x.config for x in modules if x.kind == "Pooling"), {})
        self._skips_prompt = pooling.get("include_prompt") is False
        self._modes = [] if setup.embedder.by_token else _modes(pooling) or ["mean"]
        origin = "as its config says" if _modes(pooling) else "since no config names another"
        self.detail = f"with {' and '.join(self._modes)} pooling, {origin}"
        self.detail = self.detail if self._modes else "with a vector for each token"
        self._steps: list[Step] = []
        width *= len(self._modes) or 1
        for module in (x for x in modules if x.kind not in ("Pooling", "MultiVectorMask")):
            if (step := _step(module, width)) is not None:
                self._steps.append(step)
                width = step(np.ones(width, np.float32)).shape[-1]
            self.detail += f", {'then' if step else 'without'} {module.folder.name}"

    def __call__(self, vectors: Array, ids: Array | None) -> Array:
        places = np.arange(len(vectors))
        if ids is not None and (self._skips_prompt or not self._modes):
            kept = self._kept(pieces(ids, self._setup))
            places = places[kept] if kept.any() else places
        vectors = vectors[places]
        if self._modes:
            vectors = np.hstack([_POOLINGS[mode](vectors, places) for mode in self._modes])
        for step in self._steps:
            vectors = step(vectors)
        return vectors

    def _kept(self, words: Sequence[str]) -> Array:
        embedder, start = self._setup.embedder, unframed(words).start
        ends = np.cumsum([0, *(len(_squeezed(word)) for word in words[start:])])
        text = _squeezed("".join(words[start:]))
        begun = {
            n: len(x) for n, p in embedder.prompts.items() if text.startswith(x := _squeezed(p))
        }
        if self._modes:
            length = max(begun.values(), default=0)
            return np.arange(len(words)) >= (start + np.searchsorted(ends, length) if length else 0)
        lists = (x.config.get("skiplist_words") for x in embedder.modules)
        given = (x for x in (embedder.settings.get("skiplist_words"), *lists) if x is not None)
        skipped = () if begun.get("query") else next(given, list(string.punctuation))
        return np.array([word.strip() not in skipped for word in words])


def unit_length(vectors: Array) -> Array:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-30))


def _squeezed(text: str) -> str:
    return "".join(text.casefold().split())


def _modes(pooling: Mapping[str, object]) -> list[str]:
    switches = (key for key, on in pooling.items() if on is True and "pooling_mode_" in key)
    named = pooling.get("pooling_mode") or [
        key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
        for key in switches
    ]
    modes = [
        str(x).removesuffix("_tokens") for x in (named if isinstance(named, list) else [named])
    ]
    if unknown := [mode for mode in modes if mode not in _POOLINGS]:
        raise InputError(
            f"1_Pooling/config.json asks for {unknown[0]!r} pooling. Known are "
            f"{', '.join(_POOLINGS)}; export the model with its pooling inside."
        )
    return modes


def _step(module: Module, width: int) -> Step | None:
    """None for a module that is inside the export already, or whose weights are a pickle."""
    if module.kind in ("Normalize", "Dropout"):
        return unit_length if module.kind == "Normalize" else np.asarray
    activation = str(module.config.get("activation_function", "Tanh")).rpartition(".")[2]
    if module.kind not in ("Dense", "LayerNorm") or activation not in _ACTIVATIONS:
        raise InputError(
            f"modules.json names {module.folder.name or module.kind}, which cannot be followed. "
            "Export the model with its modules inside."
        )
    path = module.folder / _WEIGHTS
    if module.config.get("in_features", width) != width or not path.is_file():
        return None
    with reading(path, f"the weights of a {module.kind} module", Exception):
        step = partial(_dense if module.kind == "Dense" else _norm, _tensors(path), module)
        step(np.ones(width, np.float32))
    return step


def _dense(weights: Mapping[str, Array], module: Module, x: Array) -> Array:
    activation = str(module.config.get("activation_function", "Tanh")).rpartition(".")[2]
    y = _ACTIVATIONS[activation](x @ weights["linear.weight"].T + weights.get("linear.bias", 0))
    if not module.config.get("use_residual"):
        return y
    return np.asarray(y + (x @ weights["residual.weight"].T if "residual.weight" in weights else x))


def _norm(weights: Mapping[str, Array], _: Module, x: Array) -> Array:
    centred = x - x.mean(axis=-1, keepdims=True)
    scaled = centred / np.sqrt(centred.var(axis=-1, keepdims=True) + 1e-5)
    return np.asarray(scaled * weights["norm.weight"] + weights["norm.bias"])


def _tensors(path: Path) -> dict[str, Array]:
    stored = import_extra("safetensors", "text", path).deserialize(read_limited(path, _MOST_BYTES))
    return {
        name: np.frombuffer(x["data"], _TYPES[x["dtype"]].numpy()).reshape(x["shape"]).astype("f")
        for name, x in stored
    }
