"""Options in, exit code out. Heavy imports wait until there is work, so `--help` is instant."""

import contextlib
import ctypes
import gc
import platform
import sys
from collections.abc import Sequence
from typing import NoReturn

from quantize_cli.cli import signals
from quantize_cli.cli.commands import ROOT
from quantize_cli.cli.console import Console
from quantize_cli.cli.outcome import failure, publish
from quantize_cli.errors import InputError

_M_ARENA_MAX = -8


def main() -> NoReturn:
    # Graphs and imports make many objects that live long; frequent collections find nothing.
    gc.set_threshold(100_000)
    if platform.libc_ver()[0] == "glibc":
        # With a heap for each thread, one stage could not use what another has freed.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    sys.exit(run(sys.argv[1:]))


def run(args: Sequence[str]) -> int:
    # Looked for by hand, so that these hold even when the rest does not parse.
    console = Console(json="--json" in args, verbose="-v" in args or "--verbose" in args)
    try:
        with signals.unwinding():
            return _dispatch(args, console)
    except signals.Stopped as stopped:
        console.error("interrupted")
        return stopped.exit_code


def _dispatch(args: Sequence[str], console: Console) -> int:
    try:
        return int(ROOT.main(args, "quantize", standalone_mode=False, obj=console))
    except Exception as error:
        result = failure(error, "", console)
        with contextlib.suppress(InputError):  # stdout itself may be what failed.
            publish([result], console)
        return result.exit_code
