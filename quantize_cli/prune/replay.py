"""Makes a model keep the tokens that another kept, so that quantization is measured alone.

The least noise can change which tokens are kept or merged. That draws pruning's error afresh, and
would be counted as quantization's.
"""

from collections.abc import Collection

import onnx_ir as ir

from quantize_cli.graph.edit import remove_unused, values_by_name


def replaying(model: ir.Model, decisions: Collection[str]) -> ir.Model:
    """A copy that takes these tensors as inputs, and no longer computes them."""
    if not decisions:
        return model
    copy = model.clone()
    values = values_by_name(copy)
    for name in decisions:
        computed, given = values[name], ir.val(name, ir.DataType.INT64)
        computed.name = f"{name}_unread"
        computed.replace_all_uses_with(given)
        copy.graph.inputs.append(given)
    remove_unused(copy)
    return copy
