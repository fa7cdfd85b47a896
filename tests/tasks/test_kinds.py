"""Each task's agreement, on answers whose right value is known or comes from a library."""

import math

import numpy as np
import pytest
import scipy.special
import scipy.stats
from seqeval.metrics.sequence_labeling import get_entities

from quantize_cli import InputError
from quantize_cli.data.preprocess.embedder import Embedder, Module
from quantize_cli.recipe.task_names import TASK_NAMES
from quantize_cli.tasks.choose import choose_task
from quantize_cli.tasks.kinds.tag import entities
from quantize_cli.tasks.task import TaskSetup
from tests.tasks.support import agreement, judge_of, named

RNG = np.random.default_rng(0)
PICTURE = {"x": np.zeros((1, 3, 16, 16), np.float32)}
IDS = {"input_ids": np.arange(12)[None]}
TAGGER = {"architectures": ["BertForTokenClassification"]}
SHAPES = {
    "classify": ((1, 10), {}),
    "lm": ((1, 12, 50), IDS),
    "ctc": ((1, 30, 9), {}),
    "embed": ((1, 12, 24), IDS),
    "segment": ((1, 4, 16, 16), PICTURE),
    "audio": ((1, 2000), {}),
}


def draws(count, shape, seed=0):
    return list(np.random.default_rng(seed).normal(size=(count, *shape)).astype(np.float32))


@pytest.mark.parametrize("name", SHAPES)
def test_agreement_is_whole_for_the_same_answers_and_falls_with_noise(name):
    shape, feed = SHAPES[name]
    exact, errors = draws(80, shape), draws(80, shape, seed=1)
    judge, found = judge_of(name, exact, [feed] * 80), []
    for size in (0, 0.05, 0.1, 0.5):
        answers = named([y + size * error for y, error in zip(exact, errors, strict=True)])
        verdict, exhibits = judge.verdict(answers, [f"sample {n}" for n in range(80)], None)
        assert verdict.low <= verdict.percent <= verdict.high
        found.append((verdict.percent, judge.standing(answers).closeness_db))
    percents, closeness = zip(*found, strict=True)
    assert percents[0] == pytest.approx(100) and percents[1] > percents[3]
    # Twice the error is four times the loss, so that the losses of layers add.
    assert closeness[1] - closeness[2] == pytest.approx(6, abs=0.3)
    assert len(exhibits) == 4 and exhibits[0].percent < verdict.percent


@pytest.mark.parametrize("name", SHAPES)
def test_answers_of_nan_do_not_agree(name):
    shape, feed = SHAPES[name]
    exact = draws(40, shape)
    assert agreement(name, exact, [y * np.nan for y in exact], [feed] * 40).percent < 35


@pytest.mark.parametrize("name", [name for name in SHAPES if name != "classify"])
def test_outputs_of_another_kind_are_refused_with_what_was_expected(name):
    with pytest.raises(InputError, match=rf"--task {name} expects .* gives y \(1\)"):
        judge_of(name, [np.zeros(1, np.float32)], [SHAPES[name][1]])


def test_a_perfect_count_still_leaves_a_doubt():
    found = agreement("classify", draws(32, (1, 5)), draws(32, (1, 5)))
    reference = scipy.stats.binomtest(32, 32).proportion_ci()
    assert (found.percent, found.count) == (100, 32)
    assert 100 * reference.low - 1.5 < found.low <= 100 * reference.low


def test_errors_that_come_together_widen_the_interval():
    exact = draws(20, (1, 100, 5))
    found = agreement("classify", exact, [-exact[0], *exact[1:]])
    assert (found.percent, found.count) == (95, 2000) and found.low <= 85


def test_a_dominant_class_does_not_hide_the_loss_of_a_rare_one():
    exact = [np.array([[1, 2 * (n < 10)]], np.float32) for n in range(500)]
    found = agreement("classify", exact, [exact[-1]] * 5 + exact[5:])
    assert found.percent == pytest.approx(100 * 2 * 5 / (10 + 5)) and found.high < 95
    assert agreement("classify", exact[10:], exact[10:]).low < 50


@pytest.mark.parametrize("roles", ["BI", "BIES"])
def test_entities_are_those_of_seqeval(roles):
    names = ["O", "O", *(f"{role}-{kind}" for role in roles for kind in ("PER", "LOC"))]
    tags = RNG.choice(names, 2000).tolist()
    assert entities(tags) == {(first, last + 1, kind) for kind, first, last in get_entities(tags)}


def test_larger_errors_give_a_forecast_that_is_as_true_as_the_count_and_steadier():
    feeds = [{"input_ids": np.array([[1, 10 + n // 8, 2, 50 + n, 2]])} for n in range(64)]
    counted, forecast = [], []
    for seed in range(60):
        exact, errors = draws(64, (1, 1), 100 + seed), draws(64, (1, 1), seed)
        found = agreement("rank", exact, list(np.add(exact, np.divide(errors, 30))), feeds)
        counted.append(found.percent)
        forecast.append(found.expected)
    assert np.mean(forecast) == pytest.approx(np.mean(counted), abs=0.25)
    assert np.std(forecast) < 0.7 * np.std(counted)


def test_padded_tokens_are_not_counted():
    exact, feed = draws(1, (1, 12, 50)), IDS | {"attention_mask": (np.arange(12) < 5)[None]}
    other = np.where(feed["attention_mask"][..., None], exact[0], -exact[0])
    found = agreement("lm", exact, [other], [feed])
    assert (found.percent, found.count) == (100, 5)


def test_kl_divergence_is_scipys():
    exact, other = draws(3, (1, 12, 50)), draws(3, (1, 12, 50), seed=1)
    both = (scipy.special.softmax(np.array(side), axis=-1) for side in (exact, other))
    found = agreement("lm", exact, other, [IDS] * 3).figures["KL divergence"]
    assert found == pytest.approx(scipy.stats.entropy(*both, axis=-1).mean(), rel=1e-4)


@pytest.mark.parametrize(
    ("listed", "path", "text"),
    [
        ("abc", [0, 1, 1, 0, 1, 4, 3, 0, 0], "aa c"),  # PaddleOCR's: no blank, and no space
        ("abcd", [4, 0, 4, 4, 3, 3, 4], "ad"),  # The blank comes last
        (["<s>", "|", "A", "<pad>", "B"], [3, 2, 0, 1, 1, 4, 3], "A B"),
    ],
)
def test_an_alphabet_is_laid_over_the_classes(listed, path, text):
    answer = {"y": 9 * np.eye(5, dtype=np.float32)[path][None]}
    judge = judge_of("ctc", [answer], alphabet=lambda: list(listed))
    assert judge.task.read(answer, {})[0].text == text


def test_an_alphabet_of_another_size_is_refused():
    with pytest.raises(InputError, match="alphabet has 3 entries, but the model has 9"):
        judge_of("ctc", draws(1, (1, 30, 9)), alphabet=lambda: "abc")


def test_a_shift_in_time_changes_no_character():
    early, late = (9 * np.eye(4, dtype="f4")[p][None] for p in ([1, 0, 2, 0, 0], [0, 1, 1, 0, 2]))
    assert agreement("ctc", [early], [late]).percent == 100


@pytest.mark.parametrize(
    ("pooling", "pooled"),
    [
        ({}, lambda x: x[:5].mean(axis=0)),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda x: x[0]),
        ({"pooling_mode_max_tokens": True}, lambda x: x[:5].max(axis=0)),
        ({"pooling_mode": "lasttoken"}, lambda x: x[4]),
    ],
)
def test_pooling_follows_the_config(pooling, pooled):
    (tokens,), feed = draws(1, (1, 12, 24)), {"attention_mask": (np.arange(12) < 5)[None]}
    judge = judge_of("embed", [tokens], [feed], embedder=Embedder({}, [Module("Pooling", pooling)]))
    (vector,) = judge.task.read({"y": tokens}, feed)
    wanted = pooled(tokens[0])
    assert vector == pytest.approx(wanted / np.linalg.norm(wanted), abs=1e-6)


def test_a_rotation_of_all_vectors_keeps_every_neighbour():
    exact, turn = draws(60, (1, 24)), np.linalg.qr(RNG.normal(size=(24, 24)))[0]
    found = agreement("embed", exact, [y @ turn for y in exact])
    assert (found.percent, found.count) == (100, 600) and found.figures["cosine"] < 0.5


def test_the_forecast_of_shared_neighbours_is_as_true_as_the_count_and_steadier():
    exact, counted, forecast = draws(64, (1, 24)), [], []
    for seed in range(1, 41):
        near = [y + x / 50 for y, x in zip(exact, draws(64, (1, 24), seed), strict=True)]
        found = agreement("embed", exact, near)
        counted.append(found.percent)
        forecast.append(found.expected)
    assert np.mean(forecast) == pytest.approx(np.mean(counted), abs=0.3)
    assert np.std(forecast) < np.std(counted) / 2


def test_one_vector_that_moves_far_does_not_outweigh_all_others():
    exact = draws(60, (1, 24))
    near = [y + slip / 100 for y, slip in zip(exact, draws(60, (1, 24), seed=1), strict=True)]
    judge = judge_of("embed", exact)
    even, uneven = (judge.standing(named(x)) for x in (near, [-exact[0], *near[1:]]))
    assert even.closeness_db - 1 < uneven.closeness_db < even.closeness_db


def test_mean_iou_counts_each_class_alike():
    exact = np.zeros((1, 16, 16), np.int64)
    exact[0, :4, :4] = 1
    found = agreement("segment", [exact], [np.roll(exact, 2, axis=2)], [PICTURE])
    assert found.percent == pytest.approx(100 * (8 / 24 + 232 / 248) / 2)


def test_only_a_slight_change_of_loudness_does_not_count():
    (clip,), (hiss,) = draws(1, (1, 40000)), draws(1, (1, 40000), seed=1)
    found = agreement("audio", [clip], [1.1 * (clip + hiss / 10)])
    assert found.figures["SI-SDR (dB)"] == pytest.approx(20, abs=0.1)
    assert found.percent == pytest.approx(99, abs=0.05)
    assert agreement("audio", [clip], [clip / 1000]).percent < 1


@pytest.mark.parametrize("streams", [True, False])
def test_one_score_for_each_step_is_a_decision_at_one_half(streams):
    speech = np.linspace(0.01, 0.99, 100, dtype=np.float32).reshape(1, 100, 1)
    found = agreement("classify", [speech], [0.4 * speech], streams=streams)
    assert (found.percent, found.count) == (0, 100)  # Half of the steps agree, but none of speech.
    assert agreement("classify", [speech], [0.9 * speech], streams=streams).percent > 90


@pytest.mark.parametrize("name", SHAPES)
def test_answers_that_say_nothing_are_no_evidence(name):
    shape, feed = SHAPES[name]
    exact = [np.zeros(shape, np.float32)] * 20
    found = agreement(name, exact, exact, [feed] * 20)
    assert found.count == 0 and math.isnan(found.percent)


@pytest.mark.parametrize(
    ("facts", "name"),
    [
        ({}, "signal"),
        ({"config": {"architectures": ["BertModel"]}}, "signal"),
        ({"config": {"architectures": ["ViTForImageClassification"]}}, "classify"),
        (
            {
                "config": {
                    "architectures": ["BertForSequenceClassification"],
                    "id2label": {"0": "x"},
                }
            },
            "rank",
        ),
        ({"config": {"architectures": ["GPT2LMHeadModel"]}}, "lm"),
        ({"config": {"architectures": ["Wav2Vec2ForCTC"]}}, "ctc"),
        ({"config": {"architectures": ["DetrForObjectDetection"]}}, "detect"),
        ({"config": {"architectures": ["SegformerForSemanticSegmentation"]}}, "segment"),
        ({"config": {"architectures": ["VitsModel"]}}, "audio"),
        ({"embedder": Embedder({}, [Module("Pooling", {})])}, "embed"),
        ({"config": {"model_type": "siglip"}, "has_towers": True}, "match"),
        ({"config": {"model_type": "siglip"}}, "embed"),
        ({"config": {"architectures": ["Dinov2Model"]}}, "embed"),
        ({"config": {"architectures": ["BertForQuestionAnswering"]}}, "span"),
        ({"config": {"architecture": "resnet18", "num_classes": 1000}}, "classify"),
        ({"config": {"architecture": "resnet18", "num_classes": 0}}, "signal"),
        ({"config": TAGGER | {"id2label": {"0": "O", "1": "B-PER"}}}, "tag"),
        ({"config": TAGGER | {"id2label": {"0": "NOUN", "1": "VERB"}}}, "classify"),
        ({"metadata": {"author": "Ultralytics", "task": "detect"}}, "detect"),
        ({"metadata": {"author": "Ultralytics", "task": "pose"}}, "pose"),
        ({"suppressed": {"boxes"}}, "detect"),
    ],
)
def test_a_task_is_chosen_only_on_hard_evidence(facts, name):
    choice = choose_task("auto", TaskSetup(**facts))
    assert choice.name == name and (choice.evidence is not None) == (name in TASK_NAMES)


def test_a_model_exported_without_its_head_is_judged_by_sqnr():
    setup = TaskSetup(config={"architectures": ["BertForTokenClassification"]})
    choice, (values,) = choose_task("auto", setup), draws(1, (1, 12, 24))
    assert choice.bound(setup, {"logits": values}, IDS)[0].name == "classify"
    assert choice.bound(setup, {"last_hidden_state": values}, IDS)[0] is None
