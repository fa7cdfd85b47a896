"""The errors that the tool raises on purpose, and how users' text is made safe to show."""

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


class QuantizeError(Exception):
    """A failure whose message is complete: it names the file, the cause and the remedy."""

    exit_code = 3

    def __init__(self, *lines: object) -> None:
        """Each line is made printable, so that a name in it can neither end nor reorder it."""
        super().__init__("\n".join(printable(str(line)) for line in lines))

    def __reduce__(self) -> tuple[type, tuple[str, ...]]:
        return type(self), tuple(str(self).split("\n"))


class InputError(QuantizeError):
    """The model, the data or an option cannot be used."""

    exit_code = 2


class ToolError(QuantizeError):
    """A fault in the tool, such as a result that does not run."""

    exit_code = 3
