"""The `Recipe`: all that follows from the options, decided once."""

import os
from dataclasses import dataclass, fields, replace
from typing import TypeVar

from quantize_cli.errors import InputError
from quantize_cli.plan.precisions import PRECISIONS, PrecisionSpec
from quantize_cli.plan.targets import HALF_FLAG, TARGETS, Format, Target
from quantize_cli.recipe.effort import EFFORTS, Effort
from quantize_cli.recipe.keywords import flag_name, is_set
from quantize_cli.recipe.options import (
    Form,
    Gates,
    Options,
    PruneOptions,
    RangeOptions,
    Reading,
    Scope,
    TaskOptions,
)

Part = TypeVar("Part", Reading, TaskOptions, RangeOptions, Scope, PruneOptions, Gates)


@dataclass(frozen=True, kw_only=True)
class DataOptions(Reading):
    calibrates: bool
    """Whether the run cannot do without samples."""
    scores_search: bool
    """Whether the search needs evaluation samples of its own, and a score on them."""
    needs_score: bool
    is_gated: bool
    """Whether a gate on accuracy needs evidence from the held-out samples."""
    threads: int
    own_share: float
    """Beside a user's texts, a language model writes this share of `samples` more."""
    refits: bool = False
    """Whether pruning fits weights to the samples, which takes more than rounding does."""
    compares: bool = False
    """Whether the samples only judge, so that none is set aside to calibrate."""


@dataclass(frozen=True, kw_only=True)
class Strategy:
    """What the tool may do unasked."""

    per_token: bool
    """Give per-token scales to layers whose outliers are tokens. The floor always may."""
    fuse_bias: bool
    """Write large dense layers as MatMulInteger, whose kernel also adds the bias."""
    float_where_faster: bool
    """Keep float compute where the cost model says that integers are slower."""
    choose_method: bool
    """Where the effort allows it, pick the method by the model's output."""
    hold_floor: bool
    raisable_share: float | None
    """Whoever asks for 4 bits and sets no gate wants the size: only this share may go to 8."""
    tune: bool


@dataclass(frozen=True, kw_only=True)
class Recipe:
    options: Options
    """As given: for the output's record, and for messages."""
    data: DataOptions
    pruning: PruneOptions
    scope: Scope
    ranges: RangeOptions
    format: Format
    effort: Effort
    strategy: Strategy
    gates: Gates
    task: TaskOptions


def resolve(options: Options) -> Recipe:
    """Raises InputError for options that do not go together."""
    fmt = _format(options)
    target, precision = fmt.target, fmt.precision
    any_operator = (options.form or default_form(options)) != "qdq"
    fastest = any_operator and fmt.simulated_bits is None
    by_rule = fastest and target.is_portable and precision.static_bits == 8
    limits = options.min_sqnr, options.min_agreement, options.max_drop
    refits, is_auto = options.prune_width is not None, options.is_auto
    if is_auto and options.stats:
        raise InputError(
            "--stats holds one model's statistics, and pruning with auto tries several. "
            "Leave it out, or give a share."
        )
    return Recipe(
        options=options,
        data=DataOptions(
            **vars(_part(Reading, options)),
            calibrates=bool(precision.static_bits or options.driver or refits or is_auto),
            refits=refits,
            scores_search=options.max_drop is not None and not is_auto,
            needs_score=options.max_drop is not None,
            is_gated=limits != (None, None, None),
            # Statistics files are merged, and must then have no sample in common.
            own_share=0.5 * bool(EFFORTS[options.effort].rounding_rows and not options.stats),
            threads=options.threads or os.cpu_count() or 1,
        ),
        pruning=_part(PruneOptions, options),
        scope=_part(Scope, options),
        ranges=_part(RangeOptions, options),
        format=fmt,
        effort=EFFORTS[options.effort],
        strategy=Strategy(
            per_token=fmt.simulated_bits is None
            and precision.input_bits == 8
            and not precision.floating
            and "per-token" in target.steps,
            fuse_bias=fastest and target.provider is None,
            float_where_faster=by_rule or options.tune,
            choose_method=options.method == "auto" and bool(precision.static_bits),
            hold_floor=fmt.simulated_bits is None or limits[:2] != (None, None),
            raisable_share=0.3 if precision.blocks and limits == (None, None, None) else None,
            tune=options.tune,
        ),
        gates=_part(Gates, options),
        task=_task(options),
    )


def default_form(options: Options) -> Form:
    """Whoever names a method expects the plain Q/DQ that other tools write with it."""
    if options.method != "auto":
        return "qdq"
    own = TARGETS[options.target].own_operators and options.simulate_bits is None
    return "ort" if own else "standard"


def fastest_form(options: Options) -> Form:
    """For a file that only onnxruntime is expected to load."""
    own_operators = TARGETS[options.target].provider is None and options.simulate_bits is None
    return "ort" if own_operators and options.method == "auto" else default_form(options)


def for_loop(recipe: Recipe, trial_samples: tuple[int, int]) -> Recipe:
    # In a generation loop, size is also the time of each token.
    strategy = replace(recipe.strategy, raisable_share=recipe.strategy.raisable_share and 0.2)
    fmt = replace(recipe.format, half_cache=recipe.format.target.for_transformers_js)
    effort = recipe.effort.for_loop(trial_samples)
    return replace(recipe, effort=effort, strategy=strategy, format=fmt)


def for_variants(recipe: Recipe) -> Recipe:
    """Whatever their target, they have the names that transformers.js loads."""
    target = replace(recipe.format.target, for_transformers_js=True)
    return replace(recipe, format=replace(recipe.format, target=target))


def idle_options(recipe: Recipe) -> tuple[str, ...]:
    """A warning for each option that was set but that the others leave nothing to do."""
    options, precision = recipe.options, recipe.format.precision
    conditions = (
        ("percentile", options.method == "percentile", "without --method percentile"),
        ("block_size", precision.blocks, "without --weights int4"),
        ("method", precision.static_bits, "where no activation range is calibrated"),
        ("stats", precision.static_bits, "where no activation range is calibrated"),
        (
            "form",
            precision.is_integer
            or recipe.format.own_operators
            or options.form == default_form(options),
            "where activations stay in float",
        ),
    )
    return tuple(
        f"{flag_name(name)} has no effect {where}."
        for name, used, where in conditions
        if is_set(options, name) and not used
    )


def _part(kind: type[Part], options: Options) -> Part:
    return kind(**{item.name: getattr(options, item.name) for item in fields(kind)})


def _task(options: Options) -> TaskOptions:
    asked = _part(TaskOptions, options)
    for name, task in (("decode", "detect"), ("alphabet", "ctc")):
        if is_set(options, name):
            if asked.task not in ("auto", task):
                raise InputError(f"--{name} is for --task {task}, and not --task {asked.task}.")
            asked = replace(asked, task=task)
    return asked


def _format(options: Options) -> Format:
    target, wanted = TARGETS[options.target], _precision(options)
    half = options.activations == "float16"
    for name in (wanted.name, *["float16"] * half):
        if name not in target.formats:
            flag = wanted.flag if name == wanted.name else HALF_FLAG
            others = ", ".join(x.name for x in TARGETS.values() if name in x.formats)
            raise InputError(
                f"{flag} does not run on {target.name}, but on {others}. {_runs(target)}"
            )
    if wanted.input_scales == "dynamic" and options.form == "qdq":
        raise InputError(f"{wanted.flag} cannot go with --form qdq. Use --form standard.")
    if wanted.blocks and target.only_dequantizes and options.block_size not in target.whole_blocks:
        sizes = " or ".join(map(str, target.whole_blocks))
        raise InputError(f"--target {target.name} takes a --block-size of {sizes}.")
    simulates = options.simulate_bits is not None
    if simulates and (not (wanted.static_bits and wanted.multiplies_bytes) or options.tune):
        other = "--tune" if options.tune else wanted.flag
        raise InputError(f"--simulate-bits sets every width itself: leave out {other}.")
    own = (options.form or default_form(options)) == "ort"
    if own and (target.provider is not None or simulates):
        other = f"--target {target.name}" if target.provider else "--simulate-bits"
        raise InputError(f"--form ort cannot go with {other}: its operators are onnxruntime's own.")
    numbers = options.block_size, options.simulate_bits
    return Format(target, wanted, options.per_tensor, *numbers, own_operators=own, half=half)


def _precision(options: Options) -> PrecisionSpec:
    by_option = {row.option: row for row in PRECISIONS.values()}
    named = {
        n: getattr(options, n) for n in ("weights", "mode", "activations") if is_set(options, n)
    }
    half = options.activations == "float16"
    if half or options.activations == options.weights:  # One row then stands for both options.
        named.pop("activations" if half else "weights", None)
    named = named or {"mode": "weights" if half else "static"}
    wanted, *others = (by_option[item] for item in named.items())
    clashes = [other.flag for other in others if not other.stores_only]
    clashes += ["--per-tensor"] * (wanted.blocks and options.per_tensor)
    clashes += [HALF_FLAG] * (half and wanted.is_integer)
    if wanted.floating and options.weights == "int8":
        clashes.append("--weights int8")
    if clashes:
        runs = _runs(TARGETS[options.target])
        raise InputError(f"{wanted.flag} cannot go with {clashes[0]}. {runs}")
    return wanted


def _runs(target: Target) -> str:
    return f"--target {target.name} runs {target.flags}."
