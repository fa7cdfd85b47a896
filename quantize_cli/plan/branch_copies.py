"""Branch copies: one dense layer that stands in both branches of an If, as in a merged decoder.

They are calibrated, rescaled and rounded as one layer, so that their weight is stored once.
"""

import onnx_ir as ir

from quantize_cli.graph.edit import is_op, subgraphs


def first_copy(weight: ir.Value) -> ir.Node | None:
    """If two branch copies and nothing else read the weight: the first in the model."""
    readers = list(weight.consumers())
    if len(readers) != 2 or not all(_is_plain_product(x, weight) for x in readers):
        return None
    assert isinstance(weight.graph, ir.Graph)
    graphs = {reader.graph: reader for reader in readers}
    if len(graphs) == 1 or weight.graph in graphs:
        return None
    for node in weight.graph:
        if is_op(node, "If") and set(branches := subgraphs(node)) == graphs.keys():
            return graphs[branches[0]]
    return None


def _is_plain_product(node: ir.Node, weight: ir.Value) -> bool:
    return is_op(node, "MatMul") and node.inputs[1] is weight and len(weight.shape or ()) == 2
