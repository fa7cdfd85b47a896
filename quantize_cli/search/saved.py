"""All that a search decided, as plain data from which the same model is made with no search."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from quantize_cli.calibrate.methods import METHODS
from quantize_cli.errors import InputError
from quantize_cli.plan.attention import find_attentions
from quantize_cli.plan.choose import possible, small_tables
from quantize_cli.plan.precisions import PRECISIONS
from quantize_cli.plan.types import Choice
from quantize_cli.prune.cuts import Cuts
from quantize_cli.prune.pruner import Pruner
from quantize_cli.recipe.options import PruneOptions
from quantize_cli.recipe.values import suggestion
from quantize_cli.search.quantizer import Allocation

VERSION = 2
_RENAMED_IN_2 = {"roomy": "unclipped"}
_FUSED = " with bias"
_REDO = "Remove [choices] from the settings, to search again."


@dataclass(frozen=True, kw_only=True)
class Saved:
    version: int = VERSION
    method: str
    unclipped: bool
    refitted: list[int]
    """The stages of `--effort max` that were kept."""
    padded: bool = False
    """Whether channels may be padded, which otherwise depends on the processor."""
    rotated: bool = False
    """Whether the residual stream was."""
    integer_attention: list[str] = field(default_factory=list)
    layers: dict[str, str]
    pruning: Mapping[str, object] = field(default_factory=dict)
    """The shares that were `asked`, and the `widths` and `tokens` that they led to."""

    def as_data(self) -> dict[str, Any]:
        return {key: x for key, x in asdict(self).items() if key != "pruning" or x}

    @property
    def sha256(self) -> str:
        return hashlib.sha256(json.dumps(self.as_data(), sort_keys=True).encode()).hexdigest()


def saved_from(allocation: Allocation, asked: PruneOptions, cuts: Cuts) -> Saved:
    tokens = {str(number): share for number, share in cuts.tokens.items()}
    pruning = {"asked": asked.shares, "widths": dict(cuts.widths), "tokens": tokens}
    ranges = allocation.quantizer.ranges
    layers = {name: x.precision + _FUSED * x.fuse_bias for name, x in allocation.choices.items()}
    return Saved(
        method=ranges.method,
        unclipped=ranges.unclipped,
        refitted=list(allocation.refitted),
        padded=allocation.quantizer.pads_channels,
        rotated=allocation.quantizer.draft.is_rotated,
        integer_attention=sorted(allocation.quantizer.integer_attention),
        layers=layers,
        pruning=pruning if _is_searched(asked) else {},
    )


def read_saved(given: Any) -> Saved:
    if isinstance(given, dict) and given.get("version") == 1:
        given = {_RENAMED_IN_2.get(key, key): x for key, x in given.items()} | {"version": VERSION}
    optional = {"padded": False, "rotated": False, "integer_attention": [], "pruning": {}}
    match optional | given if isinstance(given, dict) else None:
        case {"version": int(version)} if version != VERSION:
            raise InputError(
                f"The saved choices have version {version}, and this release reads {VERSION}."
            )
        case {
            "version": _,
            "method": str(method),
            "unclipped": bool(unclipped),
            "refitted": [*stages],
            "padded": bool(padded),
            "rotated": bool(rotated),
            "integer_attention": [*attentions],
            "layers": {**layers},
            "pruning": dict(pruning),
            **others,
        } if method in METHODS and not others and all(isinstance(x, int) for x in stages):
            for name, precision in layers.items():
                if str(precision).removesuffix(_FUSED) not in PRECISIONS:
                    raise InputError(
                        f"The saved precision of {name!r} must be one of {', '.join(PRECISIONS)}."
                    )
            return Saved(
                method=method,
                unclipped=unclipped,
                refitted=[x for x in stages if isinstance(x, int)],
                padded=padded,
                rotated=rotated,
                integer_attention=list(map(str, attentions)),
                layers={str(name): str(precision) for name, precision in layers.items()},
                pruning=pruning,
            )
    raise InputError(
        f"The saved choices are damaged, or were saved for other --variants than these. {_REDO}"
    )


def saved_cuts(saved: Saved, pruner: Pruner) -> Cuts | None:
    """None where the options alone give them."""
    if not (saved.pruning or _is_searched(pruner.options)):
        return None
    match saved.pruning:
        case {"asked": asked, "widths": dict(widths), "tokens": dict(tokens)} if (
            asked == pruner.options.shares
        ):
            sites = pruner.surgery.sites if widths and pruner.sites else {}
            fits = all(n in sites and x in [*pruner.surgery.errors(n)] for n, x in widths.items())
            shares = (isinstance(x, float) and 0 < x <= 1 for x in tokens.values())
            if fits and all(shares) and all(map(str.isdecimal, tokens)):
                kept = {name: int(width) for name, width in widths.items()}
                return Cuts(kept, {int(number): x for number, x in tokens.items()})
    raise InputError(
        f"The saved pruning does not go with this model, these options or so few samples. {_REDO}"
    )


def _is_searched(asked: PruneOptions) -> bool:
    return asked.prune_width is not None or asked.prune_tokens == "auto"


def check_layers(saved: Saved, layers: Mapping[str, object]) -> None:
    if gone := [name for name in saved.layers if name not in layers]:
        more = f" and {len(gone) - 1} more" * (len(gone) > 1)
        raise InputError(
            f"the saved choices name the layer {gone[0]!r}{more}, which this model does not have."
            f"{suggestion(gone[0], layers)} {_REDO}"
        )


def with_saved_choices(allocation: Allocation, saved: Saved) -> Allocation:
    """What the user has fixed since, by exclusion or overrides, stays as it is."""
    quantizer, choices = allocation.quantizer, dict(allocation.choices)
    draft, fmt = quantizer.draft, quantizer.draft.format
    small = small_tables(draft.layers, quantizer.rounder.mirrors, fmt)
    for name, written in saved.layers.items():
        precision, own = written.removesuffix(_FUSED), choices[name]
        found = Choice(precision, fuse_bias=written.endswith(_FUSED))
        if own.pinned or (own.precision, own.fuse_bias) == (precision, found.fuse_bias):
            continue
        offered = draft.choices[name].precision, own.precision, fmt.storage, *fmt.steps
        if name in small:
            offered = *offered, small[name].precision
        fuses = (
            found.spec.multiplies_bytes
            and found.spec.static_bits
            and draft.layers[name].kind == "dense"
        )
        fits = precision in offered and possible(draft.layers[name], precision, fmt.target)
        if not fits or (found.fuse_bias and not (fuses and fmt.target.provider is None)):
            raise InputError(
                f"{name!r} was saved as {written}, which these options do not write. {_REDO}"
            )
        raised = found.spec.rank > own.spec.rank
        choices[name] = replace(found, reason="as saved" if raised else None, raised=raised)
    new = [name for name in choices if name not in saved.layers]
    warning = (
        f"The saved choices leave out {len(new)} of the layers, such as {next(iter(new), '')}."
    )
    attentions = frozenset(saved.integer_attention)
    if attentions and not quantizer.may_rewrite:
        raise InputError(f"The saved integer attention does not go with these options. {_REDO}")
    if gone := attentions and sorted(attentions - find_attentions(draft.model).keys()):
        raise InputError(f"The saved attention {gone[0]!r} is not in this model. {_REDO}")
    ranges = replace(quantizer.ranges, unclipped=saved.unclipped)
    return replace(
        allocation,
        quantizer=replace(
            quantizer, ranges=ranges, pads_channels=saved.padded, integer_attention=attentions
        ),
        choices=choices,
        notes=(*allocation.notes, "The saved choices were used, so no search was made."),
        warnings=(*allocation.warnings, *[warning] * bool(new)),
    )
