"""The words by which two texts are compared."""

import re
import unicodedata

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and Chinese characters.
_WORD = re.compile(f"[{_UNSPACED}]|[^\\s{_UNSPACED}]+")


def words_of(text: str) -> list[str]:
    """Without case and punctuation. In a script with no spaces, each character is a word."""
    plain = unicodedata.normalize("NFKC", text).casefold().replace("'", "").replace("\u2019", "")
    return _WORD.findall("".join(" " if unicodedata.category(x)[0] == "P" else x for x in plain))
