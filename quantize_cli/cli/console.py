"""The terminal: results on stdout, everything else on stderr."""

import contextlib
import functools
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, TextIO

import click

from quantize_cli.errors import InputError, printable

if TYPE_CHECKING:
    from quantize_cli.support.progress import ProgressLines


@dataclass
class Console:
    json: bool = False
    quiet: bool = False
    verbose: bool = False

    @property
    def color(self) -> bool:
        return _takes_color(sys.stdout)

    def show(self, text: str) -> None:
        """Print a result. A reader that has gone, as `head` does, is no failure."""
        try:
            _write(sys.stdout, text)
        except BrokenPipeError:
            pass
        except OSError as error:
            raise InputError(
                f"stdout: cannot be written ({error.strerror}). Send it somewhere else."
            ) from error

    def warn(self, messages: Iterable[str]) -> None:
        if not self.quiet:
            for message in messages:
                self._tell("warning", "yellow", printable(message))

    def error(self, message: str) -> None:
        self._tell("error", "red", message)

    def trace(self, error: BaseException) -> None:
        if self.verbose:
            _say("".join(traceback.format_exception(error)))

    def _tell(self, label: str, color: str, message: str) -> None:
        heading = f"{label}:"
        if _takes_color(sys.stderr):
            heading = click.style(heading, fg=color, bold=True)
        body = "\n".join(printable(line) for line in message.split("\n"))
        _say(f"{heading} {body}")

    @functools.cached_property
    def _lines(self) -> "ProgressLines":
        """Kept from one model to the next, so that a batch of quick ones shows progress too."""
        from quantize_cli.support.progress import ProgressLines

        return ProgressLines(_say)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Show progress, and keep stdout clear of whatever a user's script or a library prints."""
        from quantize_cli.support.progress import show_bars, show_lines

        bars = show_bars.set(_is_terminal(sys.stderr) and not self.quiet and not self.verbose)
        lines = show_lines.set(None if self.quiet else self._lines)
        try:
            with _stdout_to_stderr(), _logging(self.verbose), warnings.catch_warnings():
                if not self.verbose and not sys.warnoptions:
                    warnings.simplefilter("ignore")
                yield
        finally:
            show_bars.reset(bars)
            show_lines.reset(lines)


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def _takes_color(stream: TextIO | None) -> bool:
    return _is_terminal(stream) and not os.environ.get("NO_COLOR")


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        _write(sys.stderr, text)


def _write(stream: TextIO | None, text: str) -> None:
    if stream is None:
        return
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.rstrip("\n").encode(encoding, "backslashreplace").decode(encoding) + "\n")
        stream.flush()
    except OSError:
        # What is still buffered would fail again at exit, noisily and with another exit code.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        raise


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Done on the descriptor too, which is what C code and child processes write to."""
    if sys.stdout is None or sys.stderr is None:  # Started with one of them closed.
        with contextlib.redirect_stdout(sys.stderr):
            yield
        return
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        os.dup2(2, 1)
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


class _PrintableFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


@contextlib.contextmanager
def _logging(verbose: bool) -> Iterator[None]:
    from quantize_cli.support.progress import log

    # Without any handler, Python would print the warnings that libraries log.
    handler = logging.StreamHandler(sys.stderr) if verbose else logging.NullHandler()
    handler.setFormatter(_PrintableFormatter("[%(relativeCreated)7.0f ms] %(message)s"))
    level = log.level
    log.setLevel(logging.DEBUG if verbose else level)
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        log.setLevel(level)
