"""The samples of one run: found, divided into calibration and evaluation, and described."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from quantize_cli.data.describe import describe
from quantize_cli.data.sample import Context, DataSource, Samples, feeds_of
from quantize_cli.data.scoring.metrics import choose_metric
from quantize_cli.data.selection import Selection, apart_from, halve, hold_out, in_order, spread
from quantize_cli.data.shaping.conform import pin_shapes, show_inputs
from quantize_cli.data.sources import DEFAULT_FOLDER, Pool, as_paths, open_default, open_source
from quantize_cli.data.synthetic import made_up
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import TensorSpec
from quantize_cli.recipe.resolve import DataOptions

MAX_STREAMED_EVALUATION = 50_000

_RANDOM_SAMPLES = 32  # More would only cost time: the ranges mean nothing.
_TIMING_SAMPLES = 4  # Enough to show that the model runs.


def load_samples(
    data: DataSource | None,
    eval_data: DataSource | None,
    inputs: Sequence[TensorSpec],
    options: DataOptions,
    model_path: Path | None,
    outputs: Sequence[TensorSpec] = (),
) -> Samples:
    """With the model's `outputs`, labels are checked against its classes before any work."""
    scored = options.labels is not None or options.metric is not None
    streamed = max(256, 4 * options.samples)
    context = Context(
        pin_shapes(inputs, options.input_shape), tuple(outputs), options, model_path, streamed
    )
    if not inputs:
        raise InputError(f"{model_path or 'The model'}: has no inputs, so it cannot be given data.")
    judging = replace(context, stream_limit=MAX_STREAMED_EVALUATION) if scored else context
    # The data comes first, because its tables set the order of the columns for all others.
    same = data is eval_data  # An iterator cannot be read a second time.
    pool = _open(data, judging if same or eval_data is None else context, "data")
    if pool is None and not (options.compares and eval_data is not None):
        pool = open_default(context)
    evaluation = pool if same and data is not None else _open(eval_data, judging, "eval_data")
    if pool is None and evaluation is None and (options.calibrates or scored):
        raise _no_data(context)
    if pool is None and options.calibrates and not options.compares:
        raise _no_data(context)
    if evaluation is None and (scored or options.needs_score or options.compares):
        evaluation = pool
    if evaluation is not None:
        return _evaluated(None if options.compares else pool, evaluation, context)
    if options.needs_score:
        raise _no_metric()
    if pool is None:
        pool = Pool("made-up values", made_up(_TIMING_SAMPLES, context), synthetic=True)
        check = in_order(spread(pool.samples, _TIMING_SAMPLES, options.seed))
        return _samples(Selection([], check, held_out=True), pool, pool, context)
    return _samples(hold_out(pool.samples, context), pool, pool, context)


def _open(source: DataSource | None, context: Context, label: str) -> Pool | None:
    paths = as_paths(source)
    if source is None or (isinstance(source, tuple) and not source):
        return None
    if paths != ["random"] or isinstance(source, Path):
        return open_source(source, context, label)
    context.warnings.append(
        "The data is random: ranges found on it will not suit real inputs, and accuracy measured "
        "on it means little. Use the result only to judge size and speed."
    )
    count = min(context.options.samples, _RANDOM_SAMPLES)
    return Pool("random values", made_up(count, context), synthetic=True)


def _evaluated(pool: Pool | None, evaluation: Pool, context: Context) -> Samples:
    options = context.options
    metric_for = choose_metric(evaluation, context)
    if metric_for is None and options.needs_score:
        raise _no_metric()
    count = len(evaluation.samples) if metric_for else options.samples
    check = spread(evaluation.samples, count, options.seed)
    if pool is None:
        chosen = Selection([], in_order(check), held_out=True)
    else:
        chosen = apart_from(pool.samples, check, context)
    if metric_for is None:
        return _samples(chosen, pool, evaluation, context)
    if not options.scores_search:
        return replace(_samples(chosen, pool, evaluation, context), metric=metric_for(chosen.check))
    search, check = halve(chosen.check, options.seed)
    if not search:
        raise InputError(f"{evaluation.origin}: --max-drop needs two or more evaluation samples.")
    context.notes.append(
        f"--max-drop searches on {len(search)} samples and reports on {len(check)} others."
    )
    return replace(
        _samples(replace(chosen, check=check), pool, evaluation, context),
        metric=metric_for(check),
        search=feeds_of([pick.sample for pick in search]),
        search_metric=metric_for(search),
    )


def _samples(chosen: Selection, pool: Pool | None, evaluation: Pool, context: Context) -> Samples:
    if pool is None or pool is evaluation:
        used = in_order({p.index: p for p in [*chosen.calibration, *chosen.check]}.values())
        description = describe(evaluation.origin, len(evaluation.samples), used)
    else:
        description = describe(pool.origin, len(pool.samples), chosen.calibration)
        description += f"; evaluation from {evaluation.origin}"
    return Samples(
        calibration=feeds_of([pick.sample for pick in chosen.calibration]),
        check=feeds_of([pick.sample for pick in chosen.check]),
        held_out=chosen.held_out,
        calibration_ids=tuple(pick.identity for pick in chosen.calibration),
        check_ids=tuple(pick.identity for pick in chosen.check),
        description=description,
        synthetic=evaluation.synthetic,
        notes=_briefly(context.notes),
        warnings=_briefly(context.warnings),
    )


def _briefly(remarks: Sequence[str], most: int = 12) -> tuple[str, ...]:
    """Without repeats. The last are kept, since they are about the run and not one file."""
    distinct = tuple(dict.fromkeys(remarks))
    if len(distinct) <= most:
        return distinct
    left_out = f"{len(distinct) - most} more remarks like these were left out."
    return (*distinct[: most // 2], left_out, *distinct[-most // 2 :])


def _no_data(context: Context) -> InputError:
    model = context.model_path
    folder = Path(DEFAULT_FOLDER) / (model.stem if model else "")
    compares = context.options.compares
    wanted = "are no samples to compare on" if compares else "is no calibration data"
    without = "Quantizing with --mode dynamic or weights needs none; " * (not compares)
    return InputError(
        f"{model or 'The model'}: there {wanted}. It takes {show_inputs(context.inputs)}.",
        "Give about a hundred real samples in one of these ways:",
        "  --data PATH               .npy or .npz arrays, images, text, audio or CSV",
        "  --data INPUT=PATH         once for each input",
        "  --data FILE.py:function   a function that yields feeds",
        f"  files in {folder}/, beside the model or in the working folder",
        f"{without}--data random tries size and speed.",
    )


def _no_metric() -> InputError:
    return InputError(
        "--max-drop needs a task score to hold. Give --eval-data with --labels FILE or one folder "
        "for each class, or with --metric FILE.py:function; or use --min-sqnr instead."
    )
