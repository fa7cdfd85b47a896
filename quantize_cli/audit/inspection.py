"""What `quantize inspect` finds in a model, whichever tool wrote it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from quantize_cli.audit.checks import Subject
from quantize_cli.audit.layers import StoredLayer
from quantize_cli.audit.rules import Violation, broken_rules
from quantize_cli.audit.weights import may_saturate
from quantize_cli.graph.edit import name_of, spec_of
from quantize_cli.graph.load import Source
from quantize_cli.plan.precisions import PRECISIONS
from quantize_cli.plan.targets import TARGETS
from quantize_cli.result import LayerReport
from quantize_cli.runtime.kernels import Kernel, kernels_of
from quantize_cli.runtime.session import Machine, RunError

_PROVENANCE_PREFIX = "quantize."
_TYPE_NAMES = {ir.DataType.FLOAT: "float32", ir.DataType.DOUBLE: "float64"}


@dataclass(frozen=True)
class Port:
    """A model input or output. A dimension is a size, a symbol, or None when unnamed."""

    name: str
    type: str | None
    shape: tuple[int | str | None, ...] | None


@dataclass(frozen=True)
class InspectedLayer:
    name: str
    op_type: str
    parameters: int
    quantized: bool
    weight_type: str | None
    granularity: str | None
    activation_type: str | None
    dynamic: bool
    kernel: str | None
    integer_kernel: bool
    may_saturate: bool
    """Whether its weights can overflow onnxruntime's kernels on x86 without VNNI."""

    def as_report(self) -> LayerReport:
        """With the precision of ours that it is most like."""
        bits = 32 if not self.quantized else 4 if str(self.weight_type).endswith("4") else 8
        bits = 16 if self.weight_type == "float16" else bits
        floating = bits < 32 and str(self.weight_type).startswith("float")
        rows = [x for x in PRECISIONS.values() if (x.weight_bits, x.floating) == (bits, floating)]
        scales = "dynamic" if self.dynamic else "static"
        width = str(self.activation_type).removeprefix("u").replace("float8e4m3fn", "int8")
        same = (r for r in rows if (r.input_scales, f"int{r.input_bits}") == (scales, width))
        in_blocks = str(self.granularity).startswith("blocks")
        others = sorted((x for x in rows if not x.is_integer), key=lambda x: x.blocks != in_blocks)
        precision = next(same, others[0]).name
        kernel = self.kernel, self.integer_kernel
        return LayerReport(self.name, self.op_type, self.parameters, precision, *kernel)


@dataclass(frozen=True, kw_only=True)
class Inspection:
    model: str
    size_bytes: int
    producer: str
    ir_version: int
    opsets: Mapping[str, int]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    operators: Mapping[str, int]
    provenance: Mapping[str, str]
    layers: tuple[InspectedLayer, ...]
    provider: str
    load_error: str | None
    """Why onnxruntime refused the model. No kernel is then known."""
    target: str | None
    violations: tuple[Violation, ...]

    @property
    def layer_reports(self) -> tuple[LayerReport, ...]:
        return tuple(layer.as_report() for layer in self.layers)

    @property
    def exit_code(self) -> int:
        return 1 if self.violations else 0


def inspect_model(source: Source, machine: Machine, target: str | None) -> Inspection:
    model, subject = source.model, Subject(source.model, TARGETS[target or "cpu"])
    violations = [] if target is None else broken_rules(subject)
    try:
        kernels, load_error = kernels_of(subject.model, machine), None
    except RunError as error:
        kernels, load_error = {}, str(error)
        if target is not None and TARGETS[target].provider is None:
            violations.append(Violation("loads", "onnxruntime must load the model"))
    return Inspection(
        model=source.label,
        size_bytes=source.size,
        producer=" ".join(filter(None, [model.producer_name, model.producer_version])),
        ir_version=model.ir_version,
        opsets={domain or "ai.onnx": version for domain, version in model.opset_imports.items()},
        inputs=tuple(_port(value) for value in model.graph.inputs if not value.is_initializer()),
        outputs=tuple(map(_port, model.graph.outputs)),
        operators=dict(Counter(node.op_type for node in subject.nodes).most_common()),
        provenance={
            key.removeprefix(_PROVENANCE_PREFIX): value
            for key, value in model.metadata_props.items()
            if key.startswith(_PROVENANCE_PREFIX)
        },
        layers=tuple(
            describe_layer(layer, kernels.get(name_of(node)))
            for node, layer in subject.layers.items()
        ),
        provider=machine.provider,
        load_error=load_error,
        target=target,
        violations=tuple(violations),
    )


def _port(value: ir.Value) -> Port:
    return Port(name_of(value), _type_name(value.dtype), spec_of(value).shape)


def _type_name(dtype: ir.DataType | None) -> str | None:
    return None if dtype is None else _TYPE_NAMES.get(dtype, dtype.name.lower())


def describe_layer(layer: StoredLayer, kernel: Kernel | None) -> InspectedLayer:
    return InspectedLayer(
        name=name_of(layer.node),
        op_type=layer.node.op_type,
        parameters=layer.parameters,
        quantized=layer.is_quantized,
        weight_type=_type_name(layer.weight_type),
        granularity=layer.granularity,
        activation_type=_type_name(layer.activation_type),
        dynamic=layer.is_dynamic,
        kernel=kernel.op_type if kernel else None,
        integer_kernel=kernel is not None and kernel.integer,
        may_saturate=may_saturate(layer),
    )
