"""Follows the token axis from the first pruned layer to the outputs, or says why it cannot."""

from dataclasses import dataclass
from typing import NoReturn

import onnx_ir as ir

from quantize_cli.errors import InputError
from quantize_cli.graph.edit import is_op
from quantize_cli.graph.rewrite import operand
from quantize_cli.prune.attention import MASK_INPUT
from quantize_cli.prune.axes import Link, links_of
from quantize_cli.prune.probe import Probe


@dataclass(frozen=True)
class Stream:
    links: dict[ir.Node, list[Link]]
    """For each node that reads tokens, what it does with each token axis."""
    axes: dict[ir.Value, set[int]]

    def has(self, kind: str) -> bool:
        return any(link.kind == kind for links in self.links.values() for link in links)


class UnsuitedToTokenPruning(InputError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"cannot prune tokens: {reason}. Leave out --prune-tokens for this model.")
        self.reason = reason


def refuse(reason: str) -> NoReturn:
    raise UnsuitedToTokenPruning(reason)


def follow_tokens(graph: ir.Graph, start: ir.Value, axis: int, probe: Probe) -> Stream:
    stream = Stream({}, {start: {axis}})
    for node in graph:
        read = {
            (index, axis)
            for index, value in enumerate(node.inputs)
            if value is not None
            for axis in stream.axes.get(value, ())
        }
        if read and not is_op(node, "Shape"):
            stream.links[node] = _token_links(node, read, probe)
            carried = {link.output for link in stream.links[node] if link.output is not None}
            if carried:
                stream.axes.update(dict.fromkeys(node.outputs, carried))
    for value in stream.axes:
        if value.is_graph_output():
            _refuse_per_token(value)
        if any(reader.graph is not graph for reader in value.consumers()):
            refuse(f"tensor {value.name!r} has a token axis and is read inside an If or a Loop")
    return stream


def _refuse_per_token(output: ir.Value) -> NoReturn:
    raise InputError(
        f"cannot prune tokens: output {output.name!r} has a value for each token, and pruning "
        "would drop some. Export the model with its pooling or classifier as the only output, "
        "or leave out --prune-tokens."
    )


def _token_links(node: ir.Node, read: set[tuple[int, int]], probe: Probe) -> list[Link]:
    links = [link for link in links_of(node, probe) if not read.isdisjoint(link.inputs.items())]
    followed = {pair for link in links for pair in link.inputs.items()}
    if not read <= followed or not all(_can_cut(node, link, read, probe) for link in links):
        refuse(
            f"{node.op_type} node {node.name!r} uses the positions of the tokens, "
            "or uses tokens in a way that is not recognised"
        )
    return links


def _can_cut(node: ir.Node, link: Link, read: set[tuple[int, int]], probe: Probe) -> bool:
    batch_first = (probe.dims(node.outputs[0]) or (None,))[0] == probe.batch
    others = {index for index, axis in link.inputs.items() if (index, axis) not in read}
    if link.kind == "product":
        return others <= {MASK_INPUT}
    if link.kind == "rest":
        # Without the first token the indices no longer fit, so only an average may follow.
        return all(is_op(reader, "ReduceMean") for reader in node.outputs[0].consumers())
    if link.kind == "pool" and is_op(node, "ReduceSum"):
        # The sum is rescaled for each sample, as a pooled result.
        return batch_first and len(read) == 1
    return not others or (batch_first and link.output != 0)


def is_softmax_weighted(value: ir.Value) -> bool:
    """Whether this is a product with weights that sum to one however many tokens are left."""
    node = value.producer()
    if node is None or not is_op(node, "Mul", "Unsqueeze", "Reshape", "Expand", "Transpose"):
        return is_op(node, "Softmax")
    return any(is_softmax_weighted(operand(node, i)) for i in range(2 if is_op(node, "Mul") else 1))
