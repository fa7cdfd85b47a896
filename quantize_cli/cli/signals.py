"""Ctrl-C, SIGTERM and SIGHUP unwind the stack, so that temporary files are removed."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType

_SIGNALS = [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if sys.platform != "win32" else [])]
_received: list[int] = []


class Stopped(BaseException):
    """A signal asked the run to end."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.exit_code = 128 + number


def raise_if_stopped() -> None:
    """For `except` blocks: a C extension can turn `Stopped` into an error of its own."""
    if _received:
        raise Stopped(_received[0])


@contextlib.contextmanager
def unwinding() -> Iterator[None]:
    # A signal that was ignored at start, as under nohup, stays ignored.
    before = {
        number: signal.signal(number, _stop)
        for number in _SIGNALS
        if signal.getsignal(number) is not signal.SIG_IGN
    }
    report_unraisable = sys.unraisablehook

    def resend_or_report(unraisable: "sys.UnraisableHookArgs") -> None:
        if isinstance(unraisable.exc_value, Stopped):
            # It landed in a finalizer, where Python drops exceptions.
            threading.Timer(0.01, signal.raise_signal, [_received.pop()]).start()
        else:
            report_unraisable(unraisable)

    sys.unraisablehook = resend_or_report
    try:
        yield
    finally:
        sys.unraisablehook = report_unraisable
        # After a stop the handlers stay, to shield the clean-up that runs at exit.
        if not _received:
            for number, handler in before.items():
                signal.signal(number, handler)


def _stop(number: int, _frame: FrameType | None) -> None:
    # Supervisors often signal both a process and its group: the echo must not cut the clean-up
    # short. A second Ctrl-C is a person insisting, and does.
    if not _received or number == signal.SIGINT:
        _received.append(number)
        raise Stopped(number)
