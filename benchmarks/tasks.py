"""How outputs are judged. Shares no code with the tool's own check."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from quantize_cli.numerics.tensors import Array, Feed

ANSWER = "@answer"  # what the score is computed from; never part of the SQNR
VOCABULARY_STRIDE = 16
Observations = Sequence[Feed]


@dataclass(frozen=True)
class Task:
    """`observe` keeps what matters of one sample's outputs, given its inputs.

    `score` gets a model's answers, the float model's answers and the labels.
    """

    name: str
    observe: Callable[[Feed, Feed], Feed]
    score: Callable[[Array, Array, Array], float] | None = None


def judge(
    task: Task, seen: Observations, reference: Observations, labels: Array
) -> dict[str, float]:
    names = [name for name in reference[0] if name != ANSWER]
    figures = {"sqnr_db": min(sqnr_db(_join(reference, name), _join(seen, name)) for name in names)}
    if task.score:
        answers, expected = _join(seen, ANSWER), _join(reference, ANSWER)
        figures["score"] = task.score(answers, expected, labels)
        figures["float_score"] = task.score(expected, expected, labels)
    return figures


def sqnr_db(reference: Array, other: Array) -> float:
    """200 for an exact match; minus infinity for a result that is not finite."""
    signal, noise = np.sum(reference**2), np.sum((reference - other) ** 2)
    if not np.isfinite(noise):
        return -np.inf
    return float(10 * np.log10(signal / max(noise, signal * 1e-20)))


def _join(observations: Observations, name: str) -> Array:
    return np.concatenate([np.ravel(one[name]) for one in observations], dtype=np.float64)


def _first(outputs: Feed) -> Array:
    return next(iter(outputs.values()))


def _classes(outputs: Feed, feed: Feed) -> Feed:
    return outputs | {ANSWER: _first(outputs).argmax(-1)}


def _embedding(outputs: Feed, feed: Feed) -> Feed:
    pooled = _first(outputs)[feed["attention_mask"] == 1].mean(0)
    return {"embedding": pooled, ANSWER: pooled / np.linalg.norm(pooled)}


def _next_tokens(outputs: Feed, feed: Feed) -> Feed:
    logits = _first(outputs)[0]
    shifted = logits[:-1] - logits[:-1].max(-1, keepdims=True)
    chosen = np.take_along_axis(shifted, feed["input_ids"][0, 1:, None], -1)[:, 0]
    centred = logits[:, ::VOCABULARY_STRIDE] - logits.mean(-1, keepdims=True)
    return {"logits": centred, ANSWER: np.log(np.exp(shifted).sum(-1)) - chosen}


def _faces(outputs: Feed, feed: Feed) -> Feed:
    return outputs | {ANSWER: outputs["scores"][..., 1]}


def _spearman(answers: Array, expected: Array, labels: Array) -> float:
    from scipy.stats import spearmanr

    pairs = answers.reshape(len(labels), 2, -1)
    return 100 * float(spearmanr(pairs.prod(1).sum(-1), labels).statistic)


def _anchors_kept(answers: Array, expected: Array, labels: Array) -> float:
    return _percent(np.abs(answers - expected)[expected > 0.5] <= 0.05)


def _percent(hits: Array) -> float:
    return 100 * float(np.mean(hits))


OUTPUTS = Task("", lambda outputs, feed: outputs)
TOP_1 = Task("top-1 %", _classes, lambda answers, _, labels: _percent(answers == labels))
AGREEMENT = Task("agreement %", _classes, lambda answers, floats, _: _percent(answers == floats))
SPEARMAN = Task("Spearman %", _embedding, _spearman)
PERPLEXITY = Task("perplexity", _next_tokens, lambda losses, *_: float(np.exp(losses.mean())))
ANCHORS = Task("anchors kept %", _faces, _anchors_kept)
