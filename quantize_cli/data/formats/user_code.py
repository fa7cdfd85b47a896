"""Running the user's own Python: `FILE.py:function`, generators and metrics."""

import contextlib
import importlib.util
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from quantize_cli.data.sample_ids import hash_text
from quantize_cli.errors import InputError, QuantizeError

REFERENCE = re.compile(r"(?P<file>.+\.py):(?P<function>\w+)")


@contextlib.contextmanager
def running(label: str) -> Iterator[None]:
    """Blame failures on the user's code, and keep what it prints out of the tool's results."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except QuantizeError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{label}: raised {type(error).__name__}: {error}{line_in(error, label)}. "
            "Mend that code and run again."
        ) from error


def line_in(error: BaseException, label: str) -> str:
    reference = REFERENCE.fullmatch(label)
    file = reference and Path(reference["file"]).absolute()
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename) == file]
    return f" (line {lines[-1]})" if lines else ""


def load_function(reference: str) -> Callable[..., Any]:
    match = REFERENCE.fullmatch(reference)
    if match is None:
        raise InputError(f"{reference}: does not name a function. Write it as FILE.py:function.")
    path = Path(match["file"]).absolute()
    spec = importlib.util.spec_from_file_location(f"_quantize_user_{hash_text(path)[:12]}", path)
    if not path.is_file() or spec is None:
        raise InputError(f"{match['file']}: no such file. Check the path in {reference}.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Its neighbours stay importable, as for a script: it may import them only when called.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    with running(reference):
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    function: object = getattr(module, match["function"], None)
    if not callable(function):
        own = [k for k, v in vars(module).items() if getattr(v, "__module__", "") == spec.name]
        raise InputError(
            f"{match['file']}: has no function {match['function']}. "
            f"Name one that it defines ({', '.join(own) or 'it has none'})."
        )
    return function
