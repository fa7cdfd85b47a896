"""The right texts, and the word error rate."""

from quantize_cli.data.sample import Context
from quantize_cli.data.scoring.transcripts import error_rate_scoring
from quantize_cli.data.scoring.truth import Scoring
from quantize_cli.data.sources import Pool
from quantize_cli.tasks.kinds.generate import Generate
from quantize_cli.tasks.wording import words_of


def scoring(pool: Pool, context: Context, task: Generate) -> Scoring | None:
    if context.options.labels is None:
        return None
    return error_rate_scoring(pool, context, task, "word", words_of)
