"""Brings a model into the one plain float form that the rest of the tool works on."""

import onnx_ir as ir

from quantize_cli.graph.edit import remove_unused
from quantize_cli.graph.parts import is_joined, joined, parts_of
from quantize_cli.graph.passes.constants import lift_constants
from quantize_cli.graph.passes.duplicates import merge_duplicates
from quantize_cli.graph.passes.float32 import compute_in_float32
from quantize_cli.graph.passes.fold_affine import fold_affine
from quantize_cli.graph.passes.fold_constants import fold_constants
from quantize_cli.graph.passes.fold_focus import fold_focus
from quantize_cli.graph.passes.fold_pad import fold_pads
from quantize_cli.graph.passes.folded_heads import unfold_heads
from quantize_cli.graph.passes.functions import inline_functions
from quantize_cli.graph.passes.gemm import normalize_gemms
from quantize_cli.graph.passes.global_pool import use_global_pools
from quantize_cli.graph.passes.interface import copy_constant_outputs, restore_interface
from quantize_cli.graph.passes.known_sizes import fold_known_sizes
from quantize_cli.graph.passes.matmul import normalize_matmuls
from quantize_cli.graph.passes.names import name_everything
from quantize_cli.graph.passes.no_ops import remove_no_ops, resolve_cast_like
from quantize_cli.graph.passes.opset import declare_lowest_versions, raise_opset
from quantize_cli.graph.passes.shapes import forget_shapes, infer_shapes
from quantize_cli.graph.passes.unfuse import unfuse_operators

_REWRITES = (
    remove_no_ops,
    fold_constants,
    unfuse_operators,
    fold_known_sizes,
    infer_shapes,
    # With types and ranks known, those three can do more.
    resolve_cast_like,
    remove_no_ops,
    unfuse_operators,
    fold_constants,
    unfold_heads,
    normalize_matmuls,
    normalize_gemms,
    fold_affine,
    fold_pads,
    fold_focus,
    use_global_pools,
    remove_unused,
    merge_duplicates,
)


def prepare(model: ir.Model, opset: int = 13, *, rewrite: bool = True) -> ir.Model:
    """A new model with the same inputs and outputs, in `opset` or its own if that is higher.

    Without `rewrite`, only what quantization cannot do without is changed.
    """
    if is_joined(model):
        opset = max(opset, model.opset_imports.get("", 0))
        return joined({n: prepare(x, opset, rewrite=rewrite) for n, x in parts_of(model).items()})
    prepared = model.clone()
    inline_functions(prepared)
    name_everything(prepared)
    lift_constants(prepared)
    forget_shapes(prepared)
    remove_unused(prepared)
    raise_opset(prepared, opset)
    compute_in_float32(prepared)
    for apply in _REWRITES if rewrite else ():
        apply(prepared)
    remove_unused(prepared)
    copy_constant_outputs(prepared)
    infer_shapes(prepared)
    declare_lowest_versions(prepared)
    restore_interface(prepared, model)
    return prepared
