"""The samples of one run: found, divided into calibration and evaluation, and described."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from quantize_cli.data.describe import describe
from quantize_cli.data.idle_options import refuse_idle_options
from quantize_cli.data.sample import Context, DataSource, Samples, feeds_of
from quantize_cli.data.scoring import ChooseScoring, Scoring
from quantize_cli.data.selection import (
    Pick,
    Selection,
    apart_from,
    fit_and_choose,
    grouped,
    halve,
    hold_out,
    in_order,
    own_selection,
    split_of,
    spread,
)
from quantize_cli.data.shaping.conform import pin_shapes, show_inputs
from quantize_cli.data.sources import Pool, as_paths, open_default, open_source
from quantize_cli.data.synthetic import made_up
from quantize_cli.errors import InputError
from quantize_cli.numerics.padding import real_tokens
from quantize_cli.numerics.tensors import Feed, TensorSpec
from quantize_cli.recipe.files import stem_of
from quantize_cli.recipe.options import REFIT_ROWS, Reading
from quantize_cli.recipe.resolve import DataOptions
from quantize_cli.support.files import DEFAULT_FOLDER
from quantize_cli.support.lazy import evenly

MAX_STREAMED_EVALUATION = 50_000

_RANDOM_SAMPLES = 32  # More would only cost time: the ranges mean nothing.
_ENOUGH_TO_ROUND = 96
_TIMING_SAMPLES = 4  # Enough to show that the model runs.


@dataclass(frozen=True)
class Pools:
    """The data as it was found, before it is divided."""

    data: Pool | None
    evaluation: Pool | None
    context: Context

    def first_feed(self) -> Feed | None:
        """None if there is no real sample."""
        pool = self.evaluation or self.data
        return None if pool is None or pool.synthetic else pool.samples[0].read()


def context_for(
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    options: DataOptions,
    model_path: Path | None,
) -> Context:
    """With the model's `outputs`, labels are checked against its classes before any work."""
    if not inputs:
        raise InputError(f"{model_path or 'The model'}: has no inputs, so it cannot be given data.")
    pinned, streamed = pin_shapes(inputs, options.input_shape), max(256, 4 * options.samples)
    return Context(pinned, tuple(outputs), options, model_path, streamed)


def open_pools(data: DataSource | None, eval_data: DataSource | None, context: Context) -> Pools:
    options = context.options
    scored = options.labels is not None or options.metric is not None
    judging = replace(context, stream_limit=MAX_STREAMED_EVALUATION) if scored else context
    # The data comes first, because its tables set the order of the columns for all others.
    same = data is eval_data  # An iterator cannot be read a second time.
    pool = _open(data, judging if same or eval_data is None else context, "data")
    if pool is None and not (options.compares and eval_data is not None):
        pool = open_default(context) or _own_pool(context)
    evaluation = pool if same and data is not None else _open(eval_data, judging, "eval_data")
    if pool is None and evaluation is None and (options.calibrates or scored):
        raise _no_data(context)
    if pool is None and options.calibrates and not options.compares:
        raise _no_data(context)
    if evaluation is None and (scored or options.needs_score or options.compares):
        evaluation = pool
    if not (pool is None and evaluation is None):
        refuse_idle_options(context)
    return Pools(pool, evaluation, context)


def divided(pools: Pools, choose_scoring: ChooseScoring, *, has_task: bool) -> Samples:
    pool, context = pools.data, _with_rows_to_refit(pools.data, pools.context)
    options = context.options
    counts_events = has_task or options.is_gated
    if pools.evaluation is not None:
        scoring = choose_scoring(pools.evaluation, context, evaluates=True)
        pool = None if options.compares else pool
        own = _mixed_in(pool, context)
        return _evaluated(_Division(pool, pools.evaluation, context, scoring, counts_events, own))
    if options.needs_score:
        raise _no_metric()
    if pool is None:
        pool = Pool("made-up values", made_up(_TIMING_SAMPLES, context), synthetic=True)
        chosen = Selection(
            [], in_order(*grouped(spread(pool.samples, context, _TIMING_SAMPLES))), True
        )
    elif pool.samples[0].genre:
        chosen = own_selection(pool.samples, context, options.is_gated)
    else:
        chosen = hold_out(pool.samples, context, has_task)
    scoring = None if pool.synthetic else choose_scoring(pool, context, evaluates=False)
    # Only a score that needs no labels, such as perplexity.
    scoring = None if scoring is None or scoring.labelled else scoring
    division = _Division(pool, pool, context, scoring, counts_events, _mixed_in(pool, context))
    return division.samples(chosen, (), options.samples)


def _with_rows_to_refit(pool: Pool | None, context: Context) -> Context:
    """A short text has few tokens, so by default more of those are read."""
    options = context.options
    if not (pool and options.refits and options.samples == Reading.samples):
        return context
    feeds = [sample.read() for sample in evenly(pool.samples, 8)]
    masks = zip(feeds, map(real_tokens, feeds), strict=True)
    sizes = [max(map(np.size, x.values())) if real is None else real.sum() for x, real in masks]
    wanted = np.clip(2 * REFIT_ROWS / np.mean(sizes), options.samples, 4 * options.samples)
    return replace(context, options=replace(options, samples=int(wanted)))


def _own_pool(context: Context) -> Pool | None:
    samples = context.writer(context.options.samples, True) if context.writer else ()
    return Pool("the model's own writing", samples) if samples else None


def _mixed_in(pool: Pool | None, context: Context) -> Selection:
    """The model's own samples, so that it is not fitted to the user's one kind of text."""
    is_users = pool and not pool.synthetic and pool.samples[0].genre is None
    wanted = int(context.options.samples * context.options.own_share)
    samples = context.writer(wanted, False) if is_users and wanted and context.writer else ()
    if not samples:
        return Selection([], [], held_out=True)
    own = own_selection(samples, context)
    context.notes.append(
        f"{len(own.calibration)} of the calibration samples are the model's own writing, so that "
        "it is not fitted to one kind of text."
    )
    return own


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


@dataclass(frozen=True)
class _Division:
    pool: Pool | None
    evaluation: Pool
    context: Context
    scoring: Scoring | None
    counts_events: bool
    own: Selection

    def samples(self, chosen: Selection, search: Sequence[Pick], taken: int) -> Samples:
        """`taken` of the evaluation pool have been looked at."""
        context, scoring, calibration = self.context, self.scoring, chosen.calibration
        metrics = [scoring.metric_for(x) if scoring and x else None for x in (chosen.check, search)]
        unread = max(len(self.evaluation.samples) - taken, 0) * chosen.held_out
        # Each token of a text is an event.
        fit, choose = fit_and_choose(calibration, self.counts_events and not context.continues_text)
        calibration = [*calibration, *self.own.calibration]
        fit += range(len(chosen.calibration), len(calibration))
        identities, refit = tuple(x.identity for x in calibration), [calibration[x] for x in fit]
        if context.options.refits:  # Ranges and rounding need far fewer.
            others = evenly(sorted({*range(len(calibration))} - {*fit}), _ENOUGH_TO_ROUND // 3)
            fit = evenly(fit, _ENOUGH_TO_ROUND)
            calibration, fit = [calibration[x] for x in (*fit, *others)], [*range(len(fit))]
        return Samples(
            feeds_of([pick.sample for pick in calibration]),
            fit=fit,
            refit=feeds_of([pick.sample for pick in refit]),
            choose=choose,
            check=split_of(chosen.check),
            held_out=chosen.held_out,
            calibration_ids=identities,
            check_ids=tuple(pick.identity for pick in chosen.check),
            description=self._description(chosen),
            metric=metrics[0],
            search=split_of(search),
            search_metric=metrics[1],
            own_check=split_of(self.own.check),
            synthetic=self.evaluation.synthetic,
            notes=_briefly(
                [*context.notes, *(() if self.evaluation.synthetic else _on_copies(chosen))]
            ),
            warnings=_briefly(context.warnings),
            loudness=[pick.loudness for pick in calibration],
            unread=unread,
            widened=partial(self._widened, chosen, search, taken) if unread else None,
            files=frozenset(context.files),
        )

    def _widened(
        self, chosen: Selection, search: Sequence[Pick], taken: int, count: int
    ) -> Samples:
        more = spread(self.evaluation.samples, self.context, count, taken)
        used, check, more = grouped([*chosen.calibration, *search], chosen.check, more)
        spent = {pick.group for pick in used}
        check = in_order([*check, *(pick for pick in more if pick.group not in spent)])
        return self.samples(replace(chosen, check=check), search, taken + count)

    def _description(self, chosen: Selection) -> str:
        pool, evaluation = self.pool, self.evaluation
        if pool is None or pool is evaluation:
            used = in_order({p.index: p for p in [*chosen.calibration, *chosen.check]}.values())
            return describe(evaluation.origin, len(evaluation.samples), used)
        calibration = describe(pool.origin, len(pool.samples), chosen.calibration)
        return f"{calibration}; evaluation from {evaluation.origin}"


def _evaluated(division: _Division) -> Samples:
    evaluation, context, scoring = division.evaluation, division.context, division.scoring
    options = context.options
    if scoring is None and options.needs_score:
        raise _no_metric()
    count = len(evaluation.samples) if scoring and scoring.labelled else options.samples
    corpus: Sequence[Pick] = ()
    check = spread(evaluation.samples, context, count)
    if scoring and scoring.queries:  # Every query is put to the whole corpus.
        queries = spread(scoring.queries, context, len(scoring.queries))
        corpus = [replace(x, group=x.identity) for x in in_order(check)]
        check = [replace(x, index=len(check) + x.index) for x in queries]
    elif scoring and scoring.corpus:
        needed = in_order(spread(scoring.corpus, context, len(scoring.corpus)))
        corpus = [replace(x, index=len(check) + x.index, group=x.identity) for x in needed]
    if division.pool is None:
        chosen = Selection([], in_order(*grouped(check)), held_out=True)
    else:
        chosen = apart_from(division.pool.samples, check, context)
    search: Sequence[Pick] = ()
    if options.scores_search:
        search, check = halve(chosen.check, options.seed)
        if not search:
            raise InputError(
                f"{evaluation.origin}: --max-drop needs two or more evaluation samples."
            )
        context.notes.append(
            f"--max-drop searches on {len(search)} samples and reports on {len(check)} others."
        )
        chosen, search = replace(chosen, check=check), [*corpus, *search]
    return division.samples(replace(chosen, check=[*corpus, *chosen.check]), search, count)


def _on_copies(chosen: Selection) -> Iterator[str]:
    groups = len({pick.group for pick in chosen.check})
    if chosen.held_out and 0 < groups <= len(chosen.check) / 2:
        yield (
            f"The {len(chosen.check):,} checked samples count as {groups:,}: the others are near "
            "copies, or parts of the same query, document or recording."
        )


def _briefly(remarks: Sequence[str], most: int = 12) -> tuple[str, ...]:
    """Without repeats. The last are kept, since they are about the run and not one file."""
    distinct = tuple(dict.fromkeys(remarks))
    if len(distinct) <= most:
        return distinct
    left_out = f"{len(distinct) - most} more remarks like these were left out."
    return (*distinct[: most // 2], left_out, *distinct[-most // 2 :])


def _no_data(context: Context) -> InputError:
    model = context.named or context.model_path
    folder = Path(DEFAULT_FOLDER) / (stem_of(model) if model else "")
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
        "--max-drop needs a task score to hold. Give --eval-data with --labels, or one folder "
        "for each class, or with --metric FILE.py:function; or use --min-sqnr instead."
    )
