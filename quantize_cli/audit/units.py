"""Whole units: QNN takes a node only with a DQ on each float input and a Q on each float output."""

from collections.abc import Iterator

import onnx_ir as ir

from quantize_cli.audit.checks import Offenders, Subject
from quantize_cli.audit.view import DQ, Q, code_type, is_float, made_by
from quantize_cli.graph.edit import sole_reader

_READS_SHAPE_ONLY = ("Shape", "Size")
_DATA_FIRST = ("Resize", "Upsample", "Clip", "Pad", "Dropout")
"""Their other float inputs are settings, which stay float."""


def broken_units(subject: Subject) -> Offenders:
    for node, inputs, outputs in _units(subject):
        closed = all(_only_quantized(value) for value in outputs)
        if not (closed and all(made_by(value, DQ) for value in inputs)):
            yield node


def mixed_units(subject: Subject) -> Offenders:
    for node, inputs, outputs in _units(subject):
        inputs = inputs[:1] if node.op_type == "MatMul" else inputs  # The second may be narrower.
        sources = [made_by(value, DQ) for value in inputs if value not in subject.constants]
        # A DQ straight after a Gather restores a table's rows, which are weights.
        ends = [source for source in sources if source and not made_by(source.inputs[0], "Gather")]
        ends += [reader for value in outputs for reader in value.consumers() if reader.op_type == Q]
        if len({code_type(end) for end in ends}) > 1:
            yield node


def _units(subject: Subject) -> Iterator[tuple[ir.Node, list[ir.Value], list[ir.Value]]]:
    """Each node that is computed at run time, with its unit's float inputs and outputs."""
    folded = set(subject.constants)  # With static shapes, what comes from shapes is constant too.
    absorbed = set()
    for node in subject.nodes:
        inputs = [value for value in node.inputs if value is not None]
        if node.op_type in _READS_SHAPE_ONLY or folded.issuperset(inputs):
            folded.update(node.outputs)
        elif node.op_type not in (Q, DQ) and node not in absorbed:
            last = sole_reader(node.outputs[0]) if node in subject.layers else None
            if last is None or last.op_type not in ("Relu", "Clip"):
                last = node
            absorbed.add(last)
            data = inputs[:1] if node.op_type in _DATA_FIRST else inputs
            if node.op_type == "Cast" and is_float(node.outputs[0]):
                data = []  # It only opens a unit, whatever it reads.
            yield node, list(filter(is_float, data)), list(filter(is_float, last.outputs))


def _only_quantized(value: ir.Value) -> bool:
    readers = {reader.op_type for reader in value.consumers()}
    return not value.is_graph_output() and readers <= {Q, *_READS_SHAPE_ONLY}
