"""How each weighted layer stores its weight and receives its input, whichever tool wrote it."""

from dataclasses import dataclass

import onnx_ir as ir

from quantize_cli.audit.view import DQ, Q, View, dtype_of, made_by, scale_count, tensor_of
from quantize_cli.graph.edit import attribute, input_at, sole_reader
from quantize_cli.plan.operators import WEIGHTED, Family
from quantize_cli.runtime.kernels import layers_of

_QUANTIZES_ITS_INPUT = ("DynamicQuantizeMatMul", "DynamicQuantizeLSTM")


@dataclass(frozen=True)
class StoredLayer:
    node: ir.Node
    kind: Family
    data: ir.Value | None
    stored: ir.TensorProtocol
    steps: tuple[ir.Node, ...]
    """The nodes that make the weight from what is stored, in order."""
    weight_on_left: bool

    def step(self, op_type: str) -> ir.Node | None:
        return next((node for node in self.steps if node.op_type == op_type), None)

    @property
    def parameters(self) -> int:
        if self.node.op_type == "MatMulNBits":
            return int(attribute(self.node, "K", 0) * attribute(self.node, "N", 0))
        recurrence = _origin(input_at(self.node, 2))[0] if self.kind == "recurrent" else None
        return self.stored.size + (0 if recurrence is None else recurrence.size)

    @property
    def weight_type(self) -> ir.DataType:
        dequantize = self.step(DQ)
        dtype = (dtype_of(dequantize.inputs[0]) if dequantize else None) or self.stored.dtype
        packs = self.node.op_type in ("MatMulNBits", "GatherBlockQuantized")
        if packs and dtype == ir.DataType.UINT8:
            return ir.DataType.__members__.get(f"UINT{attribute(self.node, 'bits', 4)}", dtype)
        return dtype

    @property
    def is_quantized(self) -> bool:
        return self.weight_type.is_integer() or self.weight_type.bitwidth <= 8

    @property
    def activation_type(self) -> ir.DataType | None:
        if self.kind == "table":
            return None
        if self.node.op_type in _QUANTIZES_ITS_INPUT:
            return ir.DataType.UINT8
        # A weight that is cast is restored at load, and the layer then computes in float.
        dequantize = None if self.step("Cast") else made_by(self.data, DQ)
        return dtype_of(dequantize.inputs[0] if dequantize else self.data)

    @property
    def is_dynamic(self) -> bool:
        """Whether its input's range is found at run time."""
        dequantize = made_by(self.data, DQ)
        source = made_by(dequantize.inputs[0] if dequantize else self.data, "DynamicQuantizeLinear")
        return source is not None or self.node.op_type in _QUANTIZES_ITS_INPUT

    @property
    def granularity(self) -> str | None:
        """What one weight scale covers; None for a float weight, or a scale that was not found."""
        if not self.is_quantized:
            return None
        if block := attribute(self.step(DQ) or self.node, "block_size"):
            return f"blocks of {block}"
        scales = self._scales()
        if any(made_by(scale, "Gather") not in (None, self.node) for scale in scales):
            return "per row"
        counts = [scale_count(scale) for scale in scales if tensor_of(scale) is not None]
        return None if not counts else "per tensor" if max(counts) == 1 else "per channel"

    def _scales(self) -> list[ir.Value | None]:
        index = WEIGHTED[self.node.op_type].scale
        if index is not None:
            return [input_at(self.node, index)]
        if dequantize := self.step(DQ):
            return [input_at(dequantize, 1)]
        # Otherwise the scale is a factor: of the stored weight, or of the layer's integer result.
        node = self.step("Mul") or sole_reader(self.node.outputs[0])
        while node is not None and node.op_type in ("Cast", "Add"):
            node = sole_reader(node.outputs[0])
        if node is None or node.op_type not in ("Mul", DQ):
            return []
        factors = list(node.inputs[:2])
        products = [made_by(factor, "Mul", "Unsqueeze") for factor in factors]
        return factors + [value for product in products if product for value in product.inputs]


def weighted_layers(view: View) -> list[StoredLayer]:
    layers = []
    for node in layers_of(view.model):
        row = WEIGHTED[node.op_type]
        data, weight = input_at(node, int(row.weights[0] == 0)), input_at(node, row.weights[0])
        on_left = row.family in ("dense", "einsum") and data in view.constants
        if on_left:
            data, weight = weight, data
        stored, steps = _origin(weight) if weight in view.constants else (None, ())
        if stored is not None:
            layers.append(StoredLayer(node, row.family, data, stored, steps, on_left))
    return layers


def _origin(value: ir.Value | None) -> tuple[ir.TensorProtocol | None, tuple[ir.Node, ...]]:
    steps: list[ir.Node] = []
    while value is not None and tensor_of(value) is None and (node := value.producer()):
        steps.insert(0, node)
        scale_first = node.op_type == "Mul" and made_by(input_at(node, 1), "Cast", Q, DQ)
        value = input_at(node, 1 if scale_first and tensor_of(node.inputs[0]) is not None else 0)
    return tensor_of(value), tuple(steps)
