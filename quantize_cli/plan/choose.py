"""Each layer's precision before anything has been measured."""

import math
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from quantize_cli.graph.edit import is_op, name_of
from quantize_cli.numerics.half import fits_float16
from quantize_cli.numerics.packing import BYTE_ZERO, NIBBLES_ZERO
from quantize_cli.numerics.rotation import RUN
from quantize_cli.numerics.weights import WeightFormat
from quantize_cli.plan.arithmetic import arithmetic_reason, gives_coordinates, has_no_large_layer
from quantize_cli.plan.layers import LEAST_EXPERT_BLOCK, Layer
from quantize_cli.plan.operators import AMPLIFIERS
from quantize_cli.plan.overrides import Overrides
from quantize_cli.plan.placement import row_of
from quantize_cli.plan.precisions import PRECISIONS, PrecisionSpec
from quantize_cli.plan.scope import nearest
from quantize_cli.plan.targets import Format, Target
from quantize_cli.plan.tied_weights import table_mirrors
from quantize_cli.plan.types import Choice, Choices

_LARGEST_WEIGHT = 1e8
"""A constant beyond this is a mask, and would leave the real weights beside it no levels."""
_BYTE_BLOCKS = (128, 64, 32, 16)
"""The largest that divides a row is smallest. 128 is exact enough only beside 4-bit layers."""


def possible(layer: Layer, precision: str, target: Target) -> bool:
    """Whether a layer can be written in this precision at all."""
    suits = PRECISIONS[precision].suits
    if PRECISIONS[precision].rotates and (layer.weight.inputs % RUN or layer.weight.shared):
        return False
    if suits != "kernels":
        return suits in ("any", layer.kind)
    if layer.op_type == "Gather" and layer.kind != "table":
        return False
    plain = layer.kind != "other" or layer.op_type == "ConvTranspose" or target.units == "all"
    return plain and layer.op_type in target.integer_layers


def weight_format(layer: Layer, spec: PrecisionSpec, fmt: Format) -> WeightFormat:
    if spec.blocks:
        sizes = _BYTE_BLOCKS if fmt.precision.blocks else _BYTE_BLOCKS[1:]
        fitting = (size for size in sizes if layer.weight.inputs % size == 0)
        block = fmt.block_size if spec.weight_bits < 8 else next(fitting, _BYTE_BLOCKS[-1])
        if layer.kind == "experts":  # No block may straddle two rows, of either weight.
            block = math.gcd(max(block, LEAST_EXPERT_BLOCK), *(x.shape[-1] for x in layer.weights))
        whole = fmt.target.whole_blocks
        if layer.weight.inputs % block:
            block = next((x for x in whole if x < block and layer.weight.inputs % x == 0), block)
        in_nibbles = fmt.target.for_transformers_js and layer.kind == "dense"
        return WeightFormat(
            spec.weight_bits,
            block=block,
            packed=fmt.own_operators,
            short_scales=fmt.own_operators or fmt.half,
            symmetric=fmt.target.only_dequantizes,
            whole_blocks=bool(whole),
            byte_zero=NIBBLES_ZERO if in_nibbles else BYTE_ZERO,
        )
    if spec.floating:
        return WeightFormat(
            spec.weight_bits, fmt.per_tensor and spec.weight_bits == 8, floating=True
        )
    one_scale = not fmt.target.per_channel_matmul and layer.op_type in ("MatMul", "Gather")
    per_tensor = one_scale or (fmt.per_tensor and layer.kind != "table")
    if fmt.simulated_bits is not None:
        return WeightFormat(fmt.simulated_bits, per_tensor)
    # A Conv with one channel in and out of each group has a kernel that sums no pairs.
    # A shared weight gets the same codes in each layer that reads it, however that computes.
    in_bytes = spec.multiplies_bytes or (
        layer.is_product and layer.weight.shared and fmt.precision.multiplies_bytes
    )
    paired = in_bytes and not layer.is_depthwise
    return WeightFormat(spec.weight_bits, per_tensor, pair_safe=fmt.target.pair_safe and paired)


def first_choices(
    model: ir.Model, layers: Mapping[str, Layer], fmt: Format, excluded: Mapping[str, str]
) -> dict[str, Choice]:
    nodes = {name_of(node): node for node in model.graph.all_nodes()}
    all_small = has_no_large_layer(layers.values())
    choices = {
        name: Choice("float", excluded[name], pinned=True)
        if name in excluded
        else _choose(layer, nodes[name], fmt, layers, all_small)
        for name, layer in layers.items()
    }
    why = "it shares the 8 bits of an embedding table, at no cost in size"
    mirrors = table_mirrors(layers) if fmt.precision.blocks else ()
    return choices | {n: Choice(fmt.eight_bits, why) for n in mirrors if choices[n].spec.blocks}


def small_tables(layers: Mapping[str, Layer], mirrors: Mapping[str, str], fmt: Format) -> Choices:
    """Tables in 4 bits, for a search to start from. A tied one is read from its head."""
    tables = {n for n, x in layers.items() if x.kind == "table"} - set(mirrors.values())
    found = dict.fromkeys(tables, Choice("int4-table"))
    found |= dict.fromkeys(mirrors, Choice(fmt.precision.name))
    fitting = (n for n in found if layers[n].weight.inputs % fmt.block_size == 0)
    return {name: found[name] for name in fitting if fmt.precision.blocks and fmt.own_operators}


def _choose(
    layer: Layer, node: ir.Node, fmt: Format, layers: Mapping[str, Layer], all_small: bool
) -> Choice:
    wanted, target = fmt.precision, fmt.target
    if not all(_has_ordinary_values(weight.tensor) for weight in layer.weights):
        return Choice("float", "its weights hold masks or non-finite values")
    if wanted.weight_bits == 16 and not all(fits_float16(x.tensor.numpy()) for x in layer.weights):
        return Choice("float", "its weights would overflow or vanish in float16")
    if arithmetic := arithmetic_reason(layer, node, all_small):
        most_exact = Choice(target.steps[-1], arithmetic)
        if possible(layer, most_exact.precision, target):
            return most_exact
    if not possible(layer, wanted.name, target):
        return _instead(layer, fmt)
    rounds_output = wanted.is_integer and layer.kind == "conv" and target.units == "between-layers"
    if rounds_output and (op := _amplifier(node)):
        return Choice(
            "weights", f"its output feeds {op}, which would amplify 8-bit steps", precaution=True
        )
    if rounds_output and gives_coordinates(node, layers):
        return Choice("weights", "its output becomes coordinates, which 8-bit steps would move")
    return Choice(wanted.name)


def _instead(layer: Layer, fmt: Format) -> Choice:
    """For a layer that cannot have the precision that was asked for."""
    wanted, target = fmt.precision, fmt.target
    reason = f"no {wanted.name} kernel for this {layer.op_type} on {target.name}"
    own = (x for x in PRECISIONS.values() if x.needs_own_operators and not x.stores_only)
    alike = (x for x in own if x.weight_bits == wanted.weight_bits and x.suits != "dense")
    kernel = next((x for x in alike if possible(layer, x.name, target)), None)
    if kernel and (wanted.multiplies_bytes or wanted.blocks) and target.provider is None:
        if fmt.own_operators:
            return Choice(kernel.name)
        reason += ", except with --form ort"
    return Choice(fmt.storage, None if layer.kind == "table" else reason)


def _has_ordinary_values(tensor: ir.TensorProtocol) -> bool:
    values = tensor.numpy()
    return bool(values.min() > -_LARGEST_WEIGHT and values.max() < _LARGEST_WEIGHT)


def _amplifier(node: ir.Node) -> str | None:
    """An operator that the node's output reaches unchanged, and that is wrecked by rounding."""
    for reader, index in (use for value in node.outputs for use in value.uses()):
        if is_op(reader, *AMPLIFIERS) and AMPLIFIERS[reader.op_type] == index:
            return reader.op_type
    readers = (reader for value in node.outputs for reader in value.consumers())
    passing = (r for r in readers if row_of(r).moves or is_op(r, "Relu", "Abs"))
    return next(filter(None, map(_amplifier, passing)), None)


def apply_overrides(
    choices: Choices, layers: Mapping[str, Layer], overrides: Overrides, fmt: Format
) -> dict[str, Choice]:
    wanted, target, pinned = fmt.precision, fmt.target, {}
    # Layers with calibrated ranges can be widened, since their statistics are there anyway.
    wider = (p for p in target.formats if PRECISIONS[p].static_bits > wanted.static_bits > 0)
    steps = dict.fromkeys((wanted.name, *fmt.steps, *wider))
    for name, precision in overrides.precision.items():
        if name not in layers:
            if PRECISIONS[precision].is_float:
                continue  # An unweighted node, which placement leaves out.
            raise overrides.error(f"{name!r} is not a weighted layer. {nearest(name, layers)}")
        small = (
            x.name for x in PRECISIONS.values() if x.blocks and wanted.blocks and fmt.own_operators
        )
        steps |= dict.fromkeys(small)
        offered = [step for step in steps if possible(layers[name], step, target)]
        if precision not in offered:
            raise overrides.error(
                f"{name!r} cannot be {precision} with these options. Use {', '.join(offered)}."
            )
        pinned[name] = Choice(precision, "set by the overrides file", pinned=True)
    return {name: c if c.pinned else pinned.get(name, c) for name, c in choices.items()}


def stored(choices: Choices, names: Iterable[str], reason: str) -> dict[str, Choice]:
    """These layers with float compute on 8-bit weights, unless the user fixed them."""
    free = (n for n in names if choices[n].spec.is_integer and not choices[n].pinned)
    return {**choices, **dict.fromkeys(free, Choice("weights", reason))}
