import re

import pytest

from quantize_cli.report.markdown import render_markdown
from tests.report.results import awkward_result, failure, full_result, result


def test_a_comment_holds_the_verdict_the_figures_and_the_warnings():
    comment = render_markdown([result(warnings=("It is slower.",))])
    assert "Done with 1 warning: net.onnx \u2192 net.int8.onnx" in comment.splitlines()[0]
    assert "> **Warning:** It is slower." in comment
    assert "| **Size** | 4.00x smaller, 46.8 MB \u2192 11.7 MB |" in comment


def test_names_add_no_cell_tag_or_control_character():
    lines = render_markdown([awkward_result(), awkward_result()]).split("\n")
    assert all(line.isprintable() for line in lines)
    assert "<img" not in "".join(lines)
    facts = [line for line in lines if line.startswith("| **")]
    assert {len(re.findall(r"(?<!\\)\|", line)) for line in facts} == {3}


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("layer_1/attn.out_proj", "layer_1/attn.out_proj"),
        ("__init__", r"\_\_init\_\_"),
        ("[a](b)", r"\[a\](b)"),
        ("@team #12", "@<!-- -->team #<!-- -->12"),
        ("http://example.com", "http:<!-- -->//example.com"),
        ("a\\|b &amp;", r"a\\\|b &amp;amp;"),
    ],
)
def test_a_name_is_escaped_only_where_it_would_become_markup(name, written):
    assert f"| {written} |" in render_markdown([result(model=name), failure()])


def test_a_large_batch_fits_in_one_comment_and_keeps_its_failures():
    comment = render_markdown([*[full_result()] * 200, failure()])
    assert len(comment) < 65_536
    assert "gone.onnx: no such file." in comment
    assert "do not fit here" in comment
