import pytest

from quantize_cli.errors import InputError
from quantize_cli.report.files import check_report_path, write_report
from tests.report.results import result


@pytest.mark.parametrize(
    ("name", "start"), [("r.json", "{"), ("r.md", "###"), ("R.HTML", "<!doctype html>")]
)
def test_the_suffix_chooses_the_format(tmp_path, name, start):
    write_report(tmp_path / name, [result(model="not utf-8 \udc80.onnx")])
    assert (tmp_path / name).read_text(encoding="utf-8").startswith(start)
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize(("name", "remedy"), [("r.pdf", ".json, .md"), ("no/r.md", "Create it")])
def test_a_path_that_cannot_be_used_is_refused_early(tmp_path, name, remedy):
    with pytest.raises(InputError, match=remedy):
        check_report_path(tmp_path / name)
