"""Users' text, made safe to show."""

import unicodedata

_HIDDEN = {"Cc", "Cf", "Cs", "Zl", "Zp"}
"""Controls, format marks such as right-to-left overrides, surrogates and line separators."""


def printable(text: str) -> str:
    """The text on one line, with anything that could steer a terminal or reorder it spelled out."""
    if text.isprintable():
        return text
    return "".join(ascii(c)[1:-1] if is_hidden(c) else c for c in text)


def is_hidden(character: str) -> bool:
    return unicodedata.category(character) in _HIDDEN
