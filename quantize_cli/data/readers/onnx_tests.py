"""ONNX's own test layout: test_data_set_*/input_*.pb, one sample a folder."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from quantize_cli.data.readers import Reader
from quantize_cli.data.sample import Context, Sample
from quantize_cli.data.shaping.conform import conform, show_inputs
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Array, Feed, TensorSpec
from quantize_cli.support.files import MAX_SAMPLE_BYTES, read_limited, reading
from quantize_cli.support.lazy import Lazy


def read(files: Sequence[Path], context: Context) -> Sequence[Sample]:
    by_folder = defaultdict(list)
    for path in files:
        if re.fullmatch(r"input_\d+", path.stem):
            by_folder[path.parent].append(path)
    sets = list(by_folder.values())
    return Lazy(
        len(sets), lambda i: Sample(str(sets[i][0].parent), lambda: _feed(sets[i], context))
    )


def _feed(files: Sequence[Path], context: Context) -> Feed:
    where = str(files[0].parent)
    return conform(
        _by_input(list(map(_tensor, files)), context.inputs, where), context.inputs, where
    )


def _by_input(
    tensors: Sequence[tuple[str, Array]], inputs: Sequence[TensorSpec], where: str
) -> Feed:
    """By name where the tensors have the inputs' names, and otherwise in order."""
    named = dict(tensors)
    if all(spec.name in named for spec in inputs):
        return named
    if len(tensors) != len(inputs):
        raise InputError(
            f"{where}: has {len(tensors)} input file(s), but the model takes "
            f"{show_inputs(inputs)}. Give one input_N.pb for each."
        )
    return {spec.name: values for spec, (_, values) in zip(inputs, tensors, strict=True)}


def _tensor(path: Path) -> tuple[str, Array]:
    with reading(path, "an ONNX tensor", DecodeError, ValueError, TypeError, KeyError):
        tensor = onnx.load_tensor_from_string(read_limited(path, MAX_SAMPLE_BYTES))
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError("its values are in another file")
        return tensor.name, onnx.numpy_helper.to_array(tensor)


READER = Reader("ONNX test", (".pb",), read)
