"""The JSON report, whose schema is docs/report.schema.json. Keys may be added but never changed."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from quantize_cli.report.layers import kernel_counts
from quantize_cli.result import Result, Size, TaskScore, TensorReport
from quantize_cli.support.ownership import BLANK, sealed
from quantize_cli.version import __version__

SCHEMA_VERSION = 1

_DERIVED = {Result: ("exit_code", "sqnr_db"), Size: ("ratio",), TaskScore: ("drop_percent",)}
_LEFT_OUT: dict[type, tuple[str, ...]] = {
    TensorReport: ("histogram", "kl_curve"),
    Result: ("exhibits", "choices"),
}


def render_json(results: Sequence[Result]) -> str:
    text = document(
        "results",
        exit_code=max((result.exit_code for result in results), default=0),
        results=[plain(r) | {"kernels": plain(kernel_counts(r.layers))} for r in results],
        checksum=BLANK,
    )
    return sealed(text).decode()


def document(kind: str, **content: Any) -> str:
    """Strict JSON in ASCII, so that it is safe to print whatever the names in it are."""
    head = {"schema_version": SCHEMA_VERSION, "tool_version": __version__, "kind": kind}
    return json.dumps(head | content, indent=2, allow_nan=False)


def plain(item: Any) -> Any:
    """The item in JSON's own types. A figure that is not finite becomes null."""
    if dataclasses.is_dataclass(item):
        kind: type = type(item)
        names = [field.name for field in dataclasses.fields(item)] + list(_DERIVED.get(kind, ()))
        return {n: plain(getattr(item, n)) for n in names if n not in _LEFT_OUT.get(kind, ())}
    if isinstance(item, Mapping):
        return {key: plain(value) for key, value in item.items()}
    if isinstance(item, tuple | list):
        return [plain(value) for value in item]
    if hasattr(item, "item"):  # A numpy scalar.
        item = item.item()
    return None if isinstance(item, float) and not math.isfinite(item) else item
