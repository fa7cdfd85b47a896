"""Transcripts, and the character error rate."""

import unicodedata
from collections.abc import Sequence

from quantize_cli.data.sample import Context
from quantize_cli.data.scoring.labels import find_labels
from quantize_cli.data.scoring.truth import Scoring, items
from quantize_cli.data.selection import Pick
from quantize_cli.data.sources import Pool
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Feed
from quantize_cli.tasks.kinds.ctc import Ctc, edit_distance
from quantize_cli.tasks.task import Metric

_COLUMNS = ("text", "transcript", "transcription", "sentence", "words", "label", "target")
_USELESS = 0.5  # A model that knows its task gets far fewer characters wrong.


def scoring(pool: Pool, context: Context, task: Ctc) -> Scoring | None:
    if (path := context.options.labels) is None:
        return None
    if path.is_dir():
        raise InputError(f"--labels {path}: is a folder. Expected a table with rows of file,text.")
    if not task.alphabet:
        raise InputError(f"--labels {path}: text needs the model's alphabet. Give --alphabet FILE.")
    labels = find_labels(pool, context, _COLUMNS)
    assert labels is not None
    letters = "".join(task.alphabet)
    # A model that writes only one case is not wrong where the transcript has the other.
    fold = str.upper if letters.isupper() else str.lower if letters.islower() else str

    def plain(text: Sequence[str]) -> str:
        return " ".join(unicodedata.normalize("NFC", fold("".join(text))).split())

    def metric(picks: Sequence[Pick]) -> Metric:
        truths = [plain(text) for pick in picks for text in labels.by_sample[pick.index]]

        def score(answers: Sequence[Feed]) -> float:
            texts = (plain(item.text) for item in items(task, answers, picks))
            return sum(map(edit_distance, truths, texts)) / sum(map(len, truths))

        def review(answers: Sequence[Feed]) -> Metric:
            doubt = (
                f"the float model itself gets {(rate := score(answers)):.0%} of the characters in "
                f"{path} wrong. Check the alphabet, the preprocessing and the order of the labels."
            )
            doubts = doubt if rate > _USELESS else None
            return Metric("character error rate", score, False, doubt=doubts, error_rate=True)

        return Metric("character error rate", score, review=review)

    return Scoring(metric)
