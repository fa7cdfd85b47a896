"""Folds a Pad with zeros into the Conv that reads it: Pad has no integer kernel."""

import numpy as np
import onnx_ir as ir

from quantize_cli.graph.edit import attribute, constant, input_at, is_op, rank
from quantize_cli.graph.rewrite import nodes_of, operand
from quantize_cli.numerics.tensors import Array


def fold_pads(model: ir.Model) -> None:
    for conv in nodes_of(model, "Conv"):
        dims = rank(operand(conv, 1))
        if dims is None or attribute(conv, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
            continue
        while (pad := operand(conv, 0).producer()) is not None and is_op(pad, "Pad"):
            margins = _zero_margins(pad, dims)
            if margins is None or (margins < 0).any() or margins[:, :2].any():
                break
            pads = margins[:, 2:].ravel()
            if attribute(conv, "auto_pad") != "VALID":
                pads = pads + attribute(conv, "pads", 0)
            conv.attributes.pop("auto_pad", None)
            conv.attributes["pads"] = ir.AttrInt64s("pads", pads.tolist())
            conv.replace_input_with(0, pad.inputs[0])


def _zero_margins(pad: ir.Node, dims: int) -> Array | None:
    """How many zeros go before (row 0) and after (row 1) each axis, if that is all it adds."""
    sizes = constant(pad.inputs[1])
    fill = np.zeros(()) if input_at(pad, 2) is None else constant(pad.inputs[2])
    axes = np.arange(dims) if input_at(pad, 3) is None else constant(pad.inputs[3])
    if sizes is None or axes is None or fill is None or fill.any():
        return None
    if attribute(pad, "mode", "constant") != "constant" or sizes.size != 2 * axes.size:
        return None
    margins = np.zeros((2, dims), np.int64)
    margins[:, axes] = sizes.reshape(2, -1)
    return margins
