"""The nodes that the user wants left in float."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

import onnx_ir as ir

from quantize_cli.errors import InputError
from quantize_cli.graph.edit import name_of
from quantize_cli.plan.layers import Layer

_LISTING = "`quantize inspect` lists the layers; folded nodes, such as BatchNorm, are gone."


def excluded_nodes(
    model: ir.Model,
    layers: Mapping[str, Layer],
    include: Sequence[str],
    exclude: Sequence[str],
    exclude_op: Sequence[str],
) -> dict[str, str]:
    """The reason for each. `--include` narrows the layers; the exclusions then take from those."""
    op_types = {name_of(node): node.op_type for node in model.graph.all_nodes()}
    reasons: dict[str, str] = {}
    if include:
        kept = {n for glob in include for n in _match("--include", glob, layers, "layer")}
        reasons |= {name: "not named by --include" for name in layers if name not in kept}
    for glob in exclude:
        reasons |= dict.fromkeys(_match("--exclude", glob, op_types, "node"), f"--exclude {glob}")
    for wanted in exclude_op:
        found = _match("--exclude-op", wanted, dict.fromkeys(op_types.values()), "operator")
        reasons |= {name: f"--exclude-op {wanted}" for name, op in op_types.items() if op in found}
    return reasons


def _match(option: str, glob: str, names: Iterable[str], what: str) -> list[str]:
    found = [name for name in names if name == glob or fnmatchcase(name, glob)]
    if not found:
        raise InputError(f"{option} {glob} matches no {what}. {nearest(glob, names)}")
    return found


def nearest(name: str, names: Iterable[str], listing: str = _LISTING) -> str:
    """A sentence that helps to correct a name."""
    close = difflib.get_close_matches(name.strip("*"), list(names), n=3, cutoff=0.5)
    return f"The nearest: {', '.join(close)}. {listing}" if close else listing
