"""What `quantize inspect` prints."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from quantize_cli.errors import printable
from quantize_cli.report import terminal, words
from quantize_cli.report.as_json import document, plain
from quantize_cli.report.layers import kernel_counts, kernel_lines
from quantize_cli.report.summary import Row

if TYPE_CHECKING:
    from quantize_cli.audit.inspection import InspectedLayer, Inspection, Port

_SHOWN = 6
_KEPT = "kept by "
_HEADER = ("Layer", "Operator", "Parameters", "Weights", "Input", "Kernel")


def inspection_json(inspection: Inspection) -> str:
    content = plain(inspection) | {"kernels": plain(kernel_counts(inspection.layer_reports))}
    return document("inspection", exit_code=inspection.exit_code, inspection=content)


def inspection_text(inspection: Inspection) -> str:
    """The layers come first, so that a long table does not push the findings off the screen."""
    lines = []
    if inspection.layers:
        lines = [*terminal.table(_HEADER, map(_cells, inspection.layers), numeric=(2,)), ""]
    quantized = sum(layer.quantized for layer in inspection.layers)
    lines.append(
        f"{printable(inspection.model)}: {words.file_size(inspection.size_bytes)}, "
        f"{quantized:,} of {words.count(len(inspection.layers), 'weight')} quantized"
    )
    return "\n".join(lines + terminal.labelled([*_description(inspection), *_findings(inspection)]))


def _description(inspection: Inspection) -> Iterator[Row]:
    opsets = ", ".join(f"{domain} {version}" for domain, version in inspection.opsets.items())
    producer = f"; written by {inspection.producer}" if inspection.producer else ""
    yield Row("Format", f"IR {inspection.ir_version}; opsets {opsets}{producer}")
    yield from (Row("Inputs", _port(port)) for port in inspection.inputs)
    yield from (Row("Outputs", _port(port)) for port in inspection.outputs)
    operators = [f"{n:,} {op_type}" for op_type, n in inspection.operators.items()]
    yield Row("Operators", words.listing(operators, _SHOWN) or "none")
    for key, text in sorted(inspection.provenance.items(), key=lambda x: _place(x[0])):
        layer = key.removeprefix(_KEPT)
        yield (
            Row("Provenance", f"{key} {text}") if layer == key else Row("Kept", f"{text}: {layer}")
        )
    for form, n in Counter(map(_weights, inspection.layers)).most_common():
        yield Row("Weights", f"{n:,} in {form}")


def _findings(inspection: Inspection) -> Iterator[Row]:
    if inspection.load_error is not None:
        yield Row("Kernels", f"not known: onnxruntime refuses the model ({inspection.load_error})")
    else:
        yield from (Row("Kernels", line) for line in kernel_lines(inspection.layer_reports))
    if risky := [layer.name for layer in inspection.layers if layer.may_saturate]:
        layers = f"{words.count(len(risky), 'layer')} can saturate on x86 without VNNI"
        yield Row("Saturation", f"{layers}: {words.listing(risky, _SHOWN // 2)}")
    if inspection.target is not None:
        broken = words.count(len(inspection.violations), "rule")
        outcome = f"breaks {broken}" if inspection.violations else "meets every rule"
        yield Row("Target", f"{inspection.target}: {outcome}")
        yield from (Row("Target", f"- {violation}") for violation in inspection.violations)


def _port(port: Port) -> str:
    dims = ["..."] if port.shape is None else ["?" if n is None else str(n) for n in port.shape]
    return f"{port.name}: {port.type or 'unknown type'} [{', '.join(dims)}]"


def _weights(layer: InspectedLayer) -> str:
    return ", ".join(filter(None, [layer.weight_type, layer.granularity]))


def _cells(layer: InspectedLayer) -> tuple[str, ...]:
    arithmetic = "integer" if layer.integer_kernel else "float"
    return (
        layer.name,
        layer.op_type,
        f"{layer.parameters:,}",
        _weights(layer),
        (layer.activation_type or "-") + (", dynamic" if layer.dynamic else ""),
        f"{layer.kernel} ({arithmetic})" if layer.kernel else "-",
    )


def _place(key: str) -> list[str]:
    """What layers kept comes last, with layer 2 before layer 10."""
    return [x.zfill(9) for x in re.split(r"(\d+)", key)] if key.startswith(_KEPT) else []
