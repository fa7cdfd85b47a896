"""The errors that the tool raises on purpose, each with its exit code."""

from quantize_cli.support.printable import printable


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
