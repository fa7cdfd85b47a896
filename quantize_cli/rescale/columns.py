"""Per-channel accuracy for targets that give a MatMul's weights only one scale.

x @ W + b is (x @ (W / c) + b / c) * c, and with c each column's peak, one scale suits all of W / c.
"""

import numpy as np

from quantize_cli.graph.edit import Builder, name_of, remove_unused
from quantize_cli.graph.rewrite import multiply_result
from quantize_cli.numerics.affine import exact_factors
from quantize_cli.plan.draft import Draft

_WORTHWHILE = 0.25
"""The Mul must leave at most this share of the weights' error."""


def even_out_columns(draft: Draft) -> Draft:
    model, changed = draft.model.clone(), 0
    builder, nodes = Builder(model), {name_of(node): node for node in model.graph.all_nodes()}
    for layer in (x for x in draft.layers.values() if draft.choices[x.name].spec.is_integer):
        if layer.op_type != "MatMul" or layer.kind != "dense" or layer.weight.shared:
            continue
        weight = layer.weight.tensor.numpy()
        peaks = np.abs(weight).max(axis=0)
        factors = exact_factors(peaks / (peaks.max() + 1e-30))
        if np.mean(np.square(factors)) > _WORTHWHILE:
            continue
        last = nodes[layer.name]
        last.replace_input_with(1, builder.before(last).const(weight / factors))
        if layer.bias is not None:
            last = nodes[layer.bias.node]
            last.replace_input_with(
                layer.bias.index, builder.const(layer.bias.tensor.numpy() / factors)
            )
        multiply_result(builder, last, factors)
        changed += 1
    remove_unused(model)
    return draft.rewritten(model, {"column scaling": changed} if changed else {})
