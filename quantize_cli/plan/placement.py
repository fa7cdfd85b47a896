"""Where Q/DQ goes, given each layer's precision."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import attribute, constant, is_constant, is_op, name_of, sole_reader
from quantize_cli.graph.rewrite import operand
from quantize_cli.numerics.masks import CONSTANT_MASK
from quantize_cli.plan.layers import Layer
from quantize_cli.plan.operators import CLAMPS, SAME_SCALE, UNKNOWN, UNWEIGHTED, Unweighted
from quantize_cli.plan.targets import Target
from quantize_cli.plan.types import Choices, Joint, Plan


def place(
    model: ir.Model,
    layers: Mapping[str, Layer],
    choices: Choices,
    target: Target,
    excluded: Collection[str] = (),
) -> Plan:
    """`excluded` names unweighted nodes that must stay float."""
    nodes = list(model.graph.all_nodes())
    bits = {
        node: width
        for node in nodes
        if node.name in layers and (width := choices[name_of(node)].spec.static_bits)
    }
    unweighted = [node for node in nodes if node.name not in layers and node.name not in excluded]
    find_units = _every_float_node if target.units == "all" else _between_layers
    bits |= find_units(unweighted, bits)

    edges = _Edges(target, layers)
    for node in nodes:
        if node in bits:
            edges.add(node, bits[node])
    clamped = frozenset(edges.clamped)
    return Plan(
        choices, edges.reads, edges.writes, edges.shared, clamped, edges.own(), edges.joints
    )


class _Edges:
    def __init__(self, target: Target, layers: Mapping[str, Layer]) -> None:
        self.target, self.layers = target, layers
        self.reads: dict[tuple[str, int], int] = {}
        self.writes: dict[str, int] = {}
        self.shared: dict[str, str] = {}
        self.clamped: dict[str, tuple[float, float]] = {}
        self.joints: dict[str, Joint] = {}
        self._ranged: dict[str, int] = {}

    def own(self) -> dict[str, int]:
        return {name: bits for name, bits in self._ranged.items() if name not in self.shared}

    def add(self, node: ir.Node, bits: int) -> None:
        if name_of(node.outputs[0]) in self.clamped:
            return
        layer = self.layers.get(name_of(node))
        for index, value in self._inputs(node, layer):
            # The device would narrow the second of two wide activations, so the file says so.
            narrowed = self.target.units == "all" and is_op(node, "MatMul") and layer is None
            self.reads[name_of(node), index] = 8 if narrowed and index == 1 else bits
            if not is_constant(value):
                self._ranged.setdefault(name_of(value), bits)
        # A dense layer's kernel can write floats, which is both faster and more exact.
        float_output = layer is not None and layer.kind == "dense"
        if self.target.units == "all" or not (float_output or self.target.units == "residuals"):
            self._write(
                node,
                bits,
                moves=layer is None
                and (
                    row_of(node).moves or (self.target.units == "all" and is_op(node, *SAME_SCALE))
                ),
            )
        if is_op(node, "Concat") and self.target.units == "between-layers":
            self._join(node)

    def _join(self, concat: ir.Node) -> None:
        output = concat.outputs[0]
        for _, value in data_inputs(concat) if output.name in self.writes else ():
            if (owner := self.shared.get(name_of(value), name_of(value))) in self.writes:
                alone = owner == value.name and sole_reader(value) is concat
                bounds = self.clamped.get(owner, (-np.inf, np.inf))
                self.joints.setdefault(owner, Joint(name_of(output), alone, bounds))

    def _inputs(self, node: ir.Node, layer: Layer | None) -> list[tuple[int, ir.Value]]:
        inputs = list(data_inputs(node))
        if layer is not None:
            return [(i, x) for i, x in inputs if x.name == layer.input or layer.kind == "table"]
        if self.target.units != "residuals":
            return inputs[:1] if self.target.units != "all" and is_op(node, "Div") else inputs
        if not is_op(node, "Add") or any(is_constant(value) for _, value in inputs):
            return []
        # The runtime adds the shortcut inside the Conv that makes the other input.
        fused = [i for i, value in inputs if is_op(value.producer(), "Conv") and sole_reader(value)]
        return [(i, value) for i, value in inputs if fused and i != fused[0]]

    def _write(self, node: ir.Node, bits: int, moves: bool) -> None:
        for value in filter(_may_be_float, node.outputs[:1] if not moves else node.outputs):
            source, clamp = node.inputs[0], sole_reader(value)
            if moves and source is not None and not is_constant(source):
                self.shared[name_of(value)] = self.shared.get(name_of(source), name_of(source))
            elif clamp is not None and self._absorbs(node) and (bounds := clamp_bounds(clamp)):
                value = clamp.outputs[0]
                self.clamped[name_of(value)] = bounds
            self.writes[name_of(value)] = bits
            self._ranged.setdefault(name_of(value), bits)

    def _absorbs(self, node: ir.Node) -> bool:
        return self.target.units != "all" or is_op(node, "Conv", "ConvTranspose", "Gemm")


def row_of(node: ir.Node) -> Unweighted:
    if node.domain != "":
        return UNKNOWN
    if is_op(node, "Resize") and attribute(node, "mode", "nearest") != "nearest":
        return Unweighted()
    # The fused pool gives wrong numbers with both of these, and fails to load with dilations.
    miscounts = attribute(node, "ceil_mode") and attribute(node, "count_include_pad")
    if is_op(node, "AveragePool") and (miscounts or "dilations" in node.attributes):
        return Unweighted()
    return UNWEIGHTED.get(node.op_type, UNKNOWN)


def data_inputs(node: ir.Node) -> Iterator[tuple[int, ir.Value]]:
    wanted = row_of(node).data
    for index, value in enumerate(node.inputs):
        if value is not None and (wanted is None or index in wanted) and _may_be_float(value):
            yield index, value


def clamp_bounds(node: ir.Node) -> tuple[float, float] | None:
    """The bounds of a Relu, or of a Clip whose bounds are constants."""
    if not is_op(node, *CLAMPS):
        return None
    bounds = [0.0 if node.op_type == "Relu" else -np.inf, np.inf]
    for place, value in enumerate(node.inputs[1:]):
        if (bound := constant(value)) is not None:
            bounds[place] = float(bound.item())
        elif value is not None:
            return None
    return bounds[0], bounds[1]


def _may_be_float(value: ir.Value) -> bool:
    return value.dtype in (None, ir.DataType.FLOAT) and bool(value.name)


def _between_layers(nodes: list[ir.Node], layers: Mapping[ir.Node, int]) -> dict[ir.Node, int]:
    """Nodes that get integers from a Conv and pass them on to another integer layer."""
    convs = [node for node in layers if is_op(node, "Conv", "ConvTranspose")]
    bits = {value: layers[n] for n in convs for value in (n.inputs[0], n.outputs[0]) if value}
    candidates: dict[ir.Node, int] = {}
    for node in nodes:
        values = [value for _, value in data_inputs(node)]
        variable = [value for value in values if not is_constant(value)]
        fed = variable and all(value in bits for value in variable)
        if (
            fed
            and (row_of(node).fuses or _rescales_product(node))
            and not any(map(_is_mask, values))
        ):
            candidates[node] = max(bits[value] for value in variable)
            bits |= dict.fromkeys(filter(_may_be_float, node.outputs), candidates[node])

    units: dict[ir.Node, int] = {}
    for node in reversed(candidates):
        readers = (reader for value in node.outputs for reader in value.consumers())
        if any(reader in layers or reader in units for reader in readers):
            units[node] = candidates[node]
    return units


def _rescales_product(node: ir.Node) -> bool:
    """A division that the Q after a Mul can do, by its scale."""
    divisor = constant(node.inputs[1]) if is_op(node, "Div") else None
    if divisor is None or divisor.size != 1 or not divisor.item() > 0:
        return False
    product = operand(node, 0)
    return is_op(product.producer(), "Mul") and sole_reader(product) is node


def _is_mask(value: ir.Value) -> bool:
    values = constant(value)
    return values is not None and not np.abs(values).max(initial=0) < CONSTANT_MASK


def _every_float_node(nodes: list[ir.Node], layers: Mapping[ir.Node, int]) -> dict[ir.Node, int]:
    """All nodes on floats. A connected stretch is 16-bit if any part of it needs to be."""
    units = {
        node: 8
        for node in nodes
        if not is_op(node, "Shape", "Size", "QuantizeLinear", "DequantizeLinear")
        and any(x is not None and x.dtype == ir.DataType.FLOAT for x in _ends(node))
    }
    wide = [node for node in units if row_of(node).delicate]
    wide += [node for node, bits in layers.items() if bits == 16]
    while wide:
        node = wide.pop()
        if node in units:
            units[node] = 16
        for value in _ends(node):
            if value is not None and _may_be_float(value) and not is_constant(value):
                near = (value.producer(), *value.consumers())
                wide += [other for other in near if other is not None and units.get(other) == 8]
    return units


def _ends(node: ir.Node) -> tuple[ir.Value | None, ...]:
    return (*node.inputs, *node.outputs)
