"""Perplexity, for which each text is its own label."""

from collections.abc import Sequence

from quantize_cli.data.sample import Context
from quantize_cli.data.scoring.truth import Scoring
from quantize_cli.data.selection import Pick
from quantize_cli.data.sources import Pool
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Feed
from quantize_cli.tasks.kinds.lm import LanguageModel, perplexity
from quantize_cli.tasks.task import Metric


def scoring(pool: Pool, context: Context, task: LanguageModel) -> Scoring | None:
    if context.options.labels is not None:
        raise InputError(
            f"--labels {context.options.labels}: --task lm takes none, since its score is the "
            "perplexity of the evaluation text. Leave it out."
        )

    def metric(picks: Sequence[Pick]) -> Metric:
        def score(answers: Sequence[Feed]) -> float:
            pairs = zip(answers, picks, strict=True)
            return perplexity(x for y, pick in pairs for x in task.read(y, pick.sample.read()))

        return Metric("perplexity", score, higher_is_better=False)

    return Scoring(metric, labelled=False) if task.predicts_every_token else None
