import json

import jsonschema
import numpy as np
import pytest

from quantize_cli.report.analysis import analysis_json
from quantize_cli.report.as_json import render_json
from quantize_cli.result import Size, TaskScore
from tests.report.results import (
    ANALYSIS,
    AWKWARD,
    awkward_result,
    failure,
    folder_result,
    full_result,
    judged_result,
    layer,
    result,
)
from tests.report.schema import ROOT, validate

STORED = json.loads((ROOT / "tests/formats/report.json").read_text())


def parsed(*results):
    return json.loads(render_json(results), parse_constant=pytest.fail)


def leaves(item, path=()):
    if not isinstance(item, dict | list):
        return {(path, type(item))}
    children = item.items() if isinstance(item, dict) else enumerate(item)
    return {leaf for key, child in children for leaf in leaves(child, (*path, key))}


@pytest.mark.parametrize("results", [[result()], [failure()], [full_result(), failure()]])
def test_one_model_and_many_fit_the_same_schema(results):
    document = parsed(*results)
    validate(document)
    assert [entry["model"] for entry in document["results"]] == [r.model for r in results]


def test_the_schema_refuses_a_result_with_a_key_missing():
    document = parsed(result())
    del document["results"][0]["size"]["ratio"]
    with pytest.raises(jsonschema.ValidationError):
        validate(document)


def test_every_key_of_the_stored_report_is_still_written_with_its_type():
    current = parsed(full_result(), failure())
    assert current["schema_version"] == STORED["schema_version"]
    assert leaves(STORED) <= leaves(current)


@pytest.mark.parametrize(
    ("name", "made"), [("with-task", judged_result), ("of-folder", folder_result)]
)
def test_every_key_of_the_other_stored_reports_is_still_written(name, made):
    stored = json.loads((ROOT / f"tests/formats/report-{name}.json").read_text())
    validate(current := parsed(made()))
    assert leaves(stored) <= leaves(current)


def test_derived_figures_are_included_and_chart_data_is_not():
    document = parsed(full_result(), failure())
    first = document["results"][0]
    assert (document["exit_code"], first["exit_code"]) == (2, 0)
    assert (first["sqnr_db"], first["size"]["ratio"]) == (30.04, 4)
    assert first["task"]["drop_percent"] == pytest.approx(0.5)
    assert (first["kernels"]["integer_layers"], first["kernels"]["weighted_layers"]) == (2, 3)
    assert "histogram" not in first["tensors"][0]


def test_numpy_scalars_and_figures_that_are_not_finite_give_strict_json():
    odd = result(
        task=TaskScore("f1", np.float32("nan"), float("inf"), 3),
        size=Size(np.int64(8), np.int64(2)),
        layers=(layer("a", integer_kernel=np.True_),),
    )
    document = parsed(odd)
    validate(document)
    assert document["results"][0]["task"]["float_score"] is None


def test_names_come_back_exactly_from_text_that_is_safe_to_print():
    text = render_json([awkward_result()])
    assert text.isascii() and "\x1b" not in text
    assert json.loads(text)["results"][0]["layers"][0]["name"] == AWKWARD


def test_an_analysis_fits_the_schema():
    document = json.loads(analysis_json(ANALYSIS))
    validate(document)
    assert document["analysis"]["layers"][0]["name"] == "head"
