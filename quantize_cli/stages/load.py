"""Reading the model, and the samples that fit it."""

from pathlib import Path

import onnx

from quantize_cli.data.load import load_samples
from quantize_cli.data.sample import DataSource, Samples
from quantize_cli.graph.edit import input_specs, spec_of
from quantize_cli.graph.load import Source, read_model
from quantize_cli.recipe.resolve import DataOptions
from quantize_cli.runtime.versions import check_versions


def load_model(model: Path | onnx.ModelProto) -> Source:
    return read_model(model, check_versions)


def samples_for(
    source: Source, data: DataSource | None, eval_data: DataSource | None, options: DataOptions
) -> Samples:
    inputs, outputs = input_specs(source.model), tuple(map(spec_of, source.model.graph.outputs))
    return load_samples(data, eval_data, inputs, options, source.path, outputs)
