"""The other quantizers, each at its best fair settings. One runs in each process:

python -m benchmarks.peers FUNCTION SETTINGS_JSON MODEL CALIBRATION_FOLDER OUTPUT
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import onnx

from benchmarks.workspace import FeedFolder

PER_CHANNEL_OPSET = 13
PRODUCTS = ["MatMul", "Gemm"]


def onnxruntime_static(
    model: Path, feeds: FeedFolder, output: Path, transformer: bool, method: str
) -> None:
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def __len__(self) -> int:
            return len(feeds)

        def set_range(self, start_index: int, end_index: int) -> None:
            self.remaining = (feeds[index] for index in range(start_index, end_index))

        def get_next(self) -> Any:
            return next(self.remaining, None)

    reader = Reader()
    reader.set_range(0, len(feeds))
    # Unstreamed, the histogram methods hold every tensor of every sample.
    extra: dict[str, Any] = {} if method == "MinMax" else {"CalibStridedMinMax": 1}
    scope: dict[str, Any] = {}
    if transformer:  # quantizing anything but the inputs of weighted products ruins these
        scope["op_types_to_quantize"] = extra["OpTypesToExcludeOutputQuantization"] = PRODUCTS
        scope["nodes_to_exclude"] = _attention_products(model)
    quantization.quantize_static(
        model,
        output,
        reader,
        per_channel=True,
        reduce_range=True,  # full-range weights saturate without VNNI
        activation_type=quantization.QuantType.QUInt8,
        calibrate_method=quantization.CalibrationMethod[method],
        extra_options=extra,
        **scope,
    )


def _attention_products(model: Path) -> list[str]:
    graph = onnx.load(model).graph
    weights = {weight.name for weight in graph.initializer}
    return [n.name for n in graph.node if n.op_type == "MatMul" and n.input[1] not in weights]


def onnxruntime_dynamic(model: Path, feeds: FeedFolder, output: Path, transformer: bool) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(model, output, per_channel=True, reduce_range=True)


def onnxruntime_optimized(
    model: Path, feeds: FeedFolder, output: Path, transformer: bool, kind: str
) -> None:
    """The dynamic recipe after the transformer optimizer."""
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    fused = model.with_name("fused.onnx")
    optimize_model(str(model), kind, opt_level=0).save_model_to_file(str(fused))
    types = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(fused, output, per_channel=True, reduce_range=True, extra_options=types)


def onnxruntime_int4(
    model: Path, feeds: FeedFolder, output: Path, transformer: bool, block_size: int
) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from onnxruntime.quantization.onnx_model import ONNXModel

    network = ONNXModel(onnx.load(model))
    network.replace_gemm_with_matmul()  # it would pass over a Gemm
    quantizer = MatMulNBitsQuantizer(network.model, block_size=block_size, accuracy_level=4)
    quantizer.process()
    quantizer.model.save_model_to_file(str(output))


def nncf_static(model: Path, feeds: FeedFolder, output: Path, transformer: bool) -> None:
    import nncf

    quantized = nncf.quantize(
        onnx.load(model),
        nncf.Dataset(feeds),
        subset_size=len(feeds),
        preset=nncf.QuantizationPreset.MIXED,
        model_type=nncf.ModelType.TRANSFORMER if transformer else None,
    )
    onnx.save(quantized, output)


def onnxsim_static(
    model: Path, feeds: FeedFolder, output: Path, transformer: bool, method: str
) -> None:
    import onnxsim
    from onnxsim.full_qdq import quantize_full_qdq

    simple, _ = onnxsim.simplify(onnx.load(model))
    if transformer:
        # Without inferred types it passes over smoothed layers, and it leaves dead float weights.
        smooth = onnx.shape_inference.infer_shapes(onnxsim.apply_smoothquant(simple, feeds))
        quantized, _ = onnxsim.simplify(onnxsim.quantize_static(smooth, feeds))
    else:
        quantized = quantize_full_qdq(simple, feeds, method=method, reduce_range=True)
    onnx.save(quantized, output)


def repair(model: Path, output: Path) -> dict[str, bool]:
    """Does for an old export what a peer's user would: a newer opset, and folded weights."""
    from onnxruntime.quantization import quant_pre_process

    network = onnx.load(model)
    if max(o.version for o in network.opset_import if not o.domain) >= PER_CHANNEL_OPSET:
        return {"repaired": False}
    weights = {weight.name for weight in network.graph.initializer}
    inputs = [item for item in network.graph.input if item.name not in weights]
    network = onnx.version_converter.convert_version(network, PER_CHANNEL_OPSET)
    network.ir_version = max(network.ir_version, 7)
    del network.graph.input[:]
    network.graph.input.extend(inputs)
    onnx.save(network, output)
    quant_pre_process(output, output, skip_symbolic_shape=True)
    return {"repaired": True}


def main(function: str, settings: str, model: str, feeds: str, output: str) -> None:
    # NNCF and onnxsim import torch if they find it, at a cost that their ONNX users need not pay.
    sys.modules["torch"] = None  # type: ignore[assignment]
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder) / "model.onnx"  # onnxruntime writes scratch files beside its input
        link.symlink_to(model)
        globals()[function](link, FeedFolder(Path(feeds)), Path(output), **json.loads(settings))


if __name__ == "__main__":
    main(*sys.argv[1:])
