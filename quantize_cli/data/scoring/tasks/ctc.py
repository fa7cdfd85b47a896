"""Transcripts, and the character error rate."""

import unicodedata
from collections.abc import Sequence

from quantize_cli.data.sample import Context
from quantize_cli.data.scoring.transcripts import error_rate_scoring
from quantize_cli.data.scoring.truth import Scoring
from quantize_cli.data.sources import Pool
from quantize_cli.errors import InputError
from quantize_cli.tasks.kinds.ctc import Ctc


def scoring(pool: Pool, context: Context, task: Ctc) -> Scoring | None:
    if (path := context.options.labels) is None:
        return None
    if not task.alphabet:
        raise InputError(f"--labels {path}: text needs the model's alphabet. Give --alphabet FILE.")
    letters = "".join(task.alphabet)
    # A model that writes only one case is not wrong where the transcript has the other.
    fold = str.upper if letters.isupper() else str.lower if letters.islower() else str

    def plain(text: Sequence[str]) -> str:
        return " ".join(unicodedata.normalize("NFC", fold("".join(text))).split())

    return error_rate_scoring(pool, context, task, "character", plain)
