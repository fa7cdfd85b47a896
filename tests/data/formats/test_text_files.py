import pytest

from quantize_cli.data.formats.text_files import read_text
from quantize_cli.data.sample import Context
from quantize_cli.recipe.options import Options
from quantize_cli.recipe.resolve import resolve


@pytest.mark.parametrize(
    "text", ['{"_id": "1", "text": "the lift of a wing in a slipstream ."}\n' * 50, "1 +ADw- 2\n"]
)
def test_plain_ascii_gets_no_warning(text, tmp_path):
    (tmp_path / "a.txt").write_text(text)
    context = Context((), (), resolve(Options()).data, None, 1)
    assert read_text(tmp_path / "a.txt", context) == text and not context.warnings


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Это первая строка текста.", "cp1251"), ("Le café était déjà fermé.", "cp1252")],
)
def test_a_legacy_encoding_is_read_and_named(text, encoding, tmp_path):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    context = Context((), (), resolve(Options()).data, None, 1)
    assert read_text(tmp_path / "a.txt", context) == text
    assert "is not UTF-8, and was read as" in context.warnings[0]
