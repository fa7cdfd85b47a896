"""The multiplications of one call, and what any cuts leave of them."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import is_op, name_of
from quantize_cli.plan.layers import layer_of
from quantize_cli.prune.cuts import Cuts
from quantize_cli.prune.first_token import first_token_nodes
from quantize_cli.prune.probe import Probe
from quantize_cli.prune.sites import Site

_SELECTION = 0.3  # Of one encoder layer's work: choosing and merging tokens takes about as long.


class Work:
    def __init__(
        self,
        model: ir.Model,
        probe: Probe,
        sites: Mapping[str, Site],
        attentions: Sequence[ir.Node],
    ) -> None:
        nodes, lone = list(model.graph), first_token_nodes(model.graph, probe)
        self._whole = np.array([_multiplications(node, probe) for node in nodes], float)
        for node, link in lone.items():
            tokens = (probe.dims(node.outputs[0]) or ())[link.output or 0]
            self._whole[nodes.index(node)] /= tokens[0]
        names = list(map(name_of, nodes))
        self._sites = {n: (np.isin(names, [*x.nodes]), x.count) for n, x in sites.items()}
        self._attentions = list(map(nodes.index, attentions))
        self.total = float(self._whole.sum())

    def share(self, cuts: Cuts, sites: Sequence[str] | None = None) -> float:
        """That is left of the whole model's work, or of that of these sites."""
        work, selecting = self._whole.copy(), 0.0
        for name, width in cuts.widths.items():
            work[self._sites[name][0]] *= width / self._sites[name][1]
        for number, share in cuts.tokens.items():
            work[self._attentions[number - 1] + 1 :] *= share
            selecting += _SELECTION / len(self._attentions)
        if sites is None:
            return float(work.sum() / self.total + selecting)
        inside = np.any([self._sites[name][0] for name in sites], axis=0)
        return float(work[inside].sum() / self._whole[inside].sum())

    def part(self, name: str) -> float:
        """A site's share of the whole model's work."""
        return 1 - self.share(Cuts({name: 0}))


def _multiplications(node: ir.Node, probe: Probe) -> int:
    def sizes(value: ir.Value | None) -> list[int]:
        return [x[0] for x in probe.dims(value) or ((0,), (0,))]

    if (layer := layer_of(node)) and layer.is_product:
        depth = layer.parameters // layer.weight.shape[layer.weight.axis]
    elif is_op(node, "MatMul"):
        depth = sizes(node.inputs[0])[-1]
    elif is_op(node, "Attention"):
        depth = 2 * sizes(node.inputs[1])[-2]
    else:
        return 0
    return depth * math.prod(sizes(node.outputs[0]))
