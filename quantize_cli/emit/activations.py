"""Q/DQ on the edges that the plan names. A MatMulInteger reads the codes, and needs no DQ."""

import onnx_ir as ir

from quantize_cli.emit.writer import Writer
from quantize_cli.graph.edit import constant, is_op, name_of
from quantize_cli.graph.rewrite import constant_operand, operand
from quantize_cli.plan.operators import NORMS
from quantize_cli.plan.placement import clamp_bounds
from quantize_cli.plan.types import Plan


def write_activations(writer: Writer) -> None:
    plan = writer.plan
    # For each tensor, width and graph: the output of its DQ or, if none is needed, of its Q.
    ready: dict[tuple[str, int, object], ir.Value] = {}
    for name, node in writer.nodes.items():
        table: tuple[float, int] | None = None
        for index, value in enumerate(node.inputs):
            bits = plan.reads.get((name, index))
            if bits is None or value is None:
                continue
            values, key = constant(value), (name_of(value), bits, node.graph)
            if values is not None and is_op(node, "Gather"):
                table = writer.constant_parameters(values, bits)
            if values is not None and index and is_op(node, *NORMS):
                node.replace_input_with(
                    index, _norm_constant(writer.before(node), node, index, bits)
                )
                continue
            if key not in ready and values is not None:
                ready[key] = writer.before(node).quantized_constant(values, bits)
            elif key not in ready:
                ready[key] = _for_readers(writer.before(node), value, bits, node.graph)
            node.replace_input_with(index, _as_read_by(node, ready[key], plan))
        for value in node.outputs:
            if (bits := plan.writes.get(name_of(value))) is not None:
                parameters = table or writer.ranges.parameters(name_of(value), bits)
                if value.name in plan.clamped:
                    _before_clamp(writer, node, parameters, bits)
                written = _for_all(writer.after(node), value, parameters, bits)
                key = name_of(value if _is_codes(written) else written), bits, node.graph
                ready[key] = written


def _norm_constant(writer: Writer, node: ir.Node, index: int, bits: int) -> ir.Value:
    """The gain, or the bias: in int32, at the input's scale times the gain's."""
    values = constant_operand(node, index)
    sources = [operand(node, place).producer() for place in range(index)]
    if index == 1:
        return writer.quantized_constant(values, NORMS[node.op_type] or bits)
    if not all(is_op(x, "DequantizeLinear") for x in sources):
        return writer.quantized_constant(values, bits)
    input_scale, gain_scale = (constant_operand(x, 1) for x in sources if x is not None)
    return writer.integer_bias(values, float(input_scale), gain_scale)


def _reads_codes(node: ir.Node, plan: Plan) -> bool:
    return node.name in plan.choices and plan.choices[name_of(node)].fuse_bias


def _is_codes(value: ir.Value) -> bool:
    return is_op(value.producer(), "QuantizeLinear")


def _as_read_by(node: ir.Node, value: ir.Value, plan: Plan) -> ir.Value | None:
    last = value.producer()
    return last.inputs[0] if last and _reads_codes(node, plan) and not _is_codes(value) else value


def _for_readers(writer: Writer, value: ir.Value, bits: int, graph: object) -> ir.Value:
    """For the nodes of one graph that the plan has read this value in these bits."""
    readers = [x for x, index in value.uses() if writer.plan.reads.get((name_of(x), index)) == bits]
    codes_suffice = all(_reads_codes(x, writer.plan) for x in readers if x.graph is graph)
    write = writer.codes if codes_suffice else writer.round_trip
    return write(value, *writer.ranges.parameters(name_of(value), bits), bits)


def _for_all(writer: Writer, value: ir.Value, parameters: tuple[float, int], bits: int) -> ir.Value:
    """A value that is made in integers, so that every reader gets it rounded."""
    takes_codes = {
        _reads_codes(x, writer.plan) and x.graph is value.graph for x in value.consumers()
    }
    if takes_codes != {True} or bits != 8 or value.is_graph_output():
        return writer.intercept(value, lambda raw: writer.round_trip(raw, *parameters, bits))
    codes = writer.codes(value, *parameters, bits)
    value.name = writer.fresh("t")  # As `intercept` does: the name stood for the rounded value.
    return codes


def _before_clamp(writer: Writer, clamp: ir.Node, parameters: tuple[float, int], bits: int) -> None:
    """Where saturation cannot stand in for a clamp, the node before it needs a Q to fuse."""
    (scale, zero_point), grid, bounds = parameters, writer.ranges.grid(bits), clamp_bounds(clamp)
    assert bounds is not None
    low, high = (scale * (end - zero_point) for end in (grid.lowest, grid.highest))
    if low < bounds[0] - 1e-7 or high > bounds[1] + 1e-7:
        rounded = writer.before(clamp).round_trip(operand(clamp, 0), *parameters, bits)
        clamp.replace_input_with(0, rounded)
