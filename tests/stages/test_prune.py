import json
import re
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import quantize_cli
from quantize_cli import InputError
from quantize_cli.plan.targets import TARGETS
from quantize_cli.report.page import render_html
from quantize_cli.report.text import render_text
from quantize_cli.result import Speed
from quantize_cli.verify.check import Check
from tests.harness import outputs_of, run, sqnr_db
from tests.models import folders
from tests.models import prunable as blocks
from tests.models.prunable import classifier


def fresh(done, **options):
    """Both models' logits on samples that the tool never saw."""
    feeds = classifier(count=2000, seed=5, **options)[1]
    batch = [{"x": np.concatenate([x["x"] for x in feeds])}]
    return [outputs_of(model, batch)[0][0] for model in (done.source, done.model)]


def dense_weights(model):
    return sum(np.prod(x.dims) for x in model.graph.initializer if len(x.dims) == 2)


@pytest.fixture(scope="module")
def halved():
    return run(classifier(), prune_width=0.5)


def test_a_share_takes_what_is_spare_and_the_tensors_shrink(halved):
    pruning = halved.result.pruning
    assert 0.45 < pruning.width_share <= 0.5
    assert all(x.kept == x.of for x in pruning.widths if x.unit == "heads")
    assert dense_weights(halved.model) < 0.5 * dense_weights(halved.source)
    assert sqnr_db(*fresh(halved)) > 25


def test_the_verdict_is_against_the_whole_model_on_other_samples():
    done = run(classifier(distinct=256), prune_width=0.3)
    centred = (x - x.mean(axis=1, keepdims=True) for x in fresh(done))
    assert (
        done.result.outputs[0].low_db - 2 < sqnr_db(*centred) < done.result.outputs[0].high_db + 2
    )
    assert "right" in done.result.unmet and done.result.next_step == "prune less"
    assert run(classifier(distinct=256), prune_width=0.3, min_sqnr=25).model is None


def test_every_report_says_what_each_layer_kept(halved, tmp_path, cli):
    onnx.save(halved.model, tmp_path / "m.onnx")
    shown = cli("inspect", tmp_path / "m.onnx").stdout, render_html([halved.result])
    for text in (*shown, render_text([halved.result], color=False, verbose=True)):
        assert all(f"{x}: {x.layer}" in text for x in halved.result.pruning.widths)


@pytest.mark.parametrize("goal", [{"task": "classify"}, {"min_sqnr": 24}])
def test_auto_takes_what_the_floor_allows_on_fresh_samples(goal):
    done = run(classifier(), prune_width="auto", **goal)
    exact, found = fresh(done)
    assert done.result.status == "ok" and done.result.pruning.width_share < 0.6
    if "task" in goal:
        assert np.mean(exact.argmax(1) == found.argmax(1)) >= 0.98
    else:
        assert sqnr_db(exact, found) >= goal["min_sqnr"]


def test_a_model_with_nothing_to_spare_is_left_whole():
    case = classifier(distinct=32, inner=32)
    done, whole = (run(case, min_sqnr=33, **x) for x in ({"prune_width": "auto"}, {}))
    assert done.result.pruning is None and done.result.status == "ok"
    assert [x.parameters for x in done.result.layers] == [x.parameters for x in whole.result.layers]
    assert any("Nothing more was pruned" in note for note in done.result.notes)


def test_auto_chooses_the_layers_and_shares_of_tokens_with_the_widths():
    options = {"tokens": 48, "layers": 4, "repeats": 8}
    done = run(classifier(**options), prune_width="auto", prune_tokens="auto", task="classify")
    pruning, (exact, found) = done.result.pruning, fresh(done, **options)
    assert pruning.widths and len(pruning.shares) == len(pruning.layers) > 0
    assert np.mean(exact.argmax(1) == found.argmax(1)) >= 0.98


def test_max_drop_takes_the_place_of_the_floor():
    """Only the sign of one score counts, and the samples of each sign lie far from the other's."""
    model, samples = classifier(distinct=256, count=1200)
    scores = np.concatenate([y[0] for y in outputs_of(model, samples)])[:, 0]
    sure = [x for x, y in zip(samples, scores, strict=True) if abs(y) > np.median(abs(scores))]

    def same_sign(outputs, inputs):
        exact = outputs_of(model, inputs)
        return np.mean(
            [
                (a["logits"][0, 0] > 0) == (b[0][0, 0] > 0)
                for a, b in zip(outputs, exact, strict=True)
            ]
        )

    floor, drop = (
        run((model, sure), prune_width="auto", **x).result
        for x in ({"task": "embed"}, {"task": "embed", "metric": same_sign, "max_drop": 10})
    )
    assert drop.status == "ok" and drop.floor is None
    assert not any("searches on" in note for note in drop.notes)
    assert "in place of the floor" in drop.notes[0]
    assert drop.pruning.width_share < (floor.pruning.width_share if floor.pruning else 1) - 0.1


def test_the_first_model_that_the_labels_refuse_ends_the_climb(monkeypatch):
    """Going on would let one of several pass by luck."""
    model, samples = classifier(distinct=256, count=400)
    exact = {
        x["x"].tobytes(): y[0] for x, y in zip(samples, outputs_of(model, samples), strict=True)
    }

    def fails_in_a_band(outputs, inputs):
        pairs = [
            (exact[x["x"].tobytes()], y["logits"]) for x, y in zip(inputs, outputs, strict=True)
        ]
        errors = [np.square(b - a).sum() / np.square(a).sum() for a, b in pairs]
        seen.append(-10 * np.log10(np.mean(errors) + 1e-30))
        return 2 - np.mean(errors) / 1e4 - 0.5 * (band[0] < seen[-1] < band[1])

    def closeness():
        result = run(
            (model, samples), prune_width="auto", metric=fails_in_a_band, max_drop=10
        ).result
        return result.pruning.outputs[0].pooled_sqnr_db

    seen, band = [], (0, 0)
    most_pruned = closeness()
    band = most_pruned + 1.5, most_pruned + 7
    assert closeness() > most_pruned + 6


def test_samples_with_no_near_tie_do_not_license_large_errors():
    model, samples = classifier(distinct=256, count=600)
    logits = np.array([y[0][0] for y in outputs_of(model, samples)])
    leads = np.diff(np.sort(logits)[:, -2:])[:, 0]
    (last,) = (x for x in model.graph.node if "logits" in x.output)
    last.output[0], gain = "plain", np.float32(2 / np.median(leads))
    model.graph.initializer.append(onnx.numpy_helper.from_array(gain, "gain"))
    model.graph.node.append(onnx.helper.make_node("Mul", ["plain", "gain"], ["logits"]))
    sure = [x for x, lead in zip(samples, leads, strict=True) if gain * lead > 2]
    result = run((model, sure), prune_width="auto", task="classify").result
    assert result.pruning.width_share < 0.9 and result.sqnr_db > 26


def time_by_weights(monkeypatch, disturbed=lambda _: 1):
    """As if half of the time were that of the dense layers."""

    def speeds(check, first, *others):
        sizes = [
            dense_weights(onnx.load(x) if isinstance(x, Path) else ir.to_proto(x))
            for x in (first, *others)
        ]
        ratios = [2 / (1 + x / sizes[0]) * disturbed(x / sizes[0]) for x in sizes[1:]]
        return [Speed(1, 1 / x, x, x, x, 9, 1, "CPUExecutionProvider") for x in ratios]

    monkeypatch.setattr(Check, "speeds", speeds)


def test_a_speed_is_reached_with_the_least_harm(monkeypatch):
    time_by_weights(monkeypatch)
    case = classifier(distinct=256)
    slow, fast, met = (
        run(case, prune_width="auto", min_speedup=x).result for x in (1.15, 1.4, 0.9)
    )
    assert 1.15 < slow.speed.speedup < 1.3 < 1.4 < fast.speed.speedup < 1.6
    assert slow.sqnr_db > fast.sqnr_db and met.pruning is None
    assert fast.next_step == "ask for less speed"


def test_one_slow_timing_does_not_cost_the_whole_model(monkeypatch):
    shares = []

    def slow_at_first(share):
        shares.extend([share] if share < 0.95 else [])
        return 0.85 if share in shares[:1] else 1

    time_by_weights(monkeypatch, slow_at_first)
    result = run(classifier(distinct=256), prune_width="auto", min_speedup=1.1).result
    assert result.status == "ok" and result.speed.speedup < 1.3 and min(shares) > 0.3


def test_too_few_rows_name_the_number_of_samples_that_will_do():
    with pytest.raises(InputError, match=r"needs 256 rows.*Give about \d+ samples") as error:
        run(classifier(count=24, tokens=4), prune_width=0.5)
    needed = int(re.search(r"about (\d+) samples", str(error.value))[1])
    assert run(classifier(count=needed, tokens=4), prune_width=0.5).result.pruning


@pytest.mark.parametrize(
    ("case", "options", "message"),
    [
        (lambda: blocks.residual(blocks.normed_mlp), {}, "it has no attention, MLP or"),
        (lambda: (classifier()[0], "random"), {}, "fits the model to real samples"),
        (lambda: classifier(count=8), {}, "checks it on others"),
        (lambda: blocks.residual(blocks.bottleneck), {"prune_width": 0.01}, "The least is 0.1"),
        (classifier, {"prune_width": "auto", "stats": "x.stats"}, "--stats holds one model's"),
        (classifier, {"prune_width": 50}, "auto, or the share to keep"),
    ],
)
def test_what_cannot_be_pruned_says_why(case, options, message):
    with pytest.raises(InputError, match=message):
        run(case(), **{"prune_width": 0.5} | options)


def test_auto_only_notes_a_model_that_it_cannot_prune():
    result = run(blocks.residual(blocks.normed_mlp), prune_width="Auto", prune_tokens="auto").result
    assert result.status == "ok" and result.pruning is None
    assert sum(x.startswith(("The width was not", "No token was")) for x in result.notes) == 2


@pytest.mark.parametrize(
    "options", [{"prune_width": 0.5}, {"prune_width": "auto", "prune_tokens": "auto"}]
)
def test_saved_choices_give_the_same_bytes_with_no_search(options, monkeypatch):
    first = run(classifier(), task="classify", **options)
    choices = json.loads(json.dumps(first.result.choices))
    monkeypatch.setattr("quantize_cli.stages.prune._runs", lambda *_: pytest.fail("It searched."))
    again = run(classifier(), task="classify", choices=choices, threads=2, **options)
    assert (
        first.result.pruning and again.model.SerializeToString() == first.model.SerializeToString()
    )
    with pytest.raises(InputError, match="saved pruning does not go with"):
        run(classifier(), task="classify", choices=choices, prune_width=0.7)


def test_the_stored_sample_still_makes_its_model(project, cli):
    model, samples = classifier()
    onnx.save(model, "model.onnx")
    np.save("samples.npy", np.concatenate([x["x"] for x in samples]))
    stored = Path(__file__).parents[1] / "formats/settings-with-pruning-v2.toml"
    done = cli("model.onnx", "--config", stored, "--data", "samples.npy", "--json")
    pruning = json.loads(done.stdout)["results"][0]["pruning"]
    assert [x["kept"] for x in pruning["widths"]] == [4, 64, 3, 0]
    assert (pruning["layers"], pruning["shares"]) == ([1], [0.8])


@pytest.mark.parametrize(
    "options",
    [*({"target": x} for x in TARGETS), {"activations": "float16"}, {"weights": "int4"}],
    ids=str,
)
def test_it_works_with_every_target_and_format(options):
    done = run(classifier(count=64), prune_width=0.5, effort="fast", **options)
    assert done.result.status == "ok" and done.result.pruning.width_share <= 0.5
    assert done.result.sqnr_db > 15


def test_variants_are_one_pruned_model(tmp_path):
    model, samples = classifier()
    options = {"prune_width": "auto", "task": "classify", "variants": "q8,fp16"}
    first, second = quantize_cli.quantize(model, samples, output=tmp_path / "m.onnx", **options)
    assert first.pruning.widths == second.pruning.widths != ()


def test_a_layer_that_an_option_names_is_not_removed():
    def kept(**options):
        done = run(classifier(), prune_width=0.15, effort="fast", **options)
        return [x.kept for x in done.result.pruning.widths]

    assert 0 in kept() and 0 not in kept(exclude_op="Softmax")


@pytest.mark.parametrize("make", [folders.causal, folders.encoder_decoder])
def test_a_loop_s_cache_keeps_its_shape(make, tmp_path):
    source, texts = make(tmp_path / "in"), tmp_path / "texts.txt"
    folders.sentences(texts, 80)
    options = {"prune_width": 0.7, "effort": "fast", "threads": 1}
    result = quantize_cli.quantize(source, texts, output=tmp_path / "out", **options)
    assert result.status == "ok" and result.pruning.width_share <= 0.7
    for file in source.glob("*.onnx"):
        before, after = (onnx.load(x / file.name).graph for x in (source, tmp_path / "out"))
        assert (before.input, before.output) == (after.input, after.output)


@pytest.mark.parametrize(("distinct", "inner", "is_named"), [(4, 256, True), (64, 64, False)])
def test_a_default_run_names_the_flag_only_where_much_is_spare(
    distinct, inner, is_named, monkeypatch
):
    monkeypatch.setattr("quantize_cli.search.spare._WORK", (0, np.inf))
    result = run(classifier(distinct, inner), task="classify").result
    assert any("try --prune-width auto" in note for note in result.notes) == is_named
    assert result.pruning is None
