"""The nodes that quantize and dequantize one tensor."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np
import onnx_ir as ir

from quantize_cli.calibrate.ranges import Ranges
from quantize_cli.graph.edit import Builder, name_of
from quantize_cli.graph.rewrite import move_initializer
from quantize_cli.graph.store import fingerprint
from quantize_cli.numerics.affine import FLOATS, exact_factors, quantize
from quantize_cli.numerics.masks import HUGE, SOFT_MASK
from quantize_cli.numerics.tensors import Array
from quantize_cli.plan.types import Plan, RoundedWeight

T = TypeVar("T")
_WORTH_SHARING = 256  # Bytes. Smaller constants stay beside their readers, where fusions look.


class Writer(Builder):
    def __init__(self, model: ir.Model, plan: Plan, ranges: Ranges) -> None:
        super().__init__(model)
        self.plan, self.ranges, self.target = plan, ranges, ranges.format.target
        self.simulates = ranges.format.simulated_bits is not None
        self.nodes = {name_of(node): node for node in model.graph.all_nodes()}
        self._main, self._weights = model.graph, dict[str, ir.Value]()
        self._shared: dict[tuple[ir.Graph, Hashable], object] = {}

    def const(self, values: Array | np.generic | ir.TensorProtocol, hint: str = "c") -> ir.Value:
        """Equal constants are stored once: in the main graph, if two graphs read a large one."""
        tensor = (
            ir.Tensor(np.asarray(values)) if isinstance(values, np.ndarray | np.generic) else values
        )
        if tensor.nbytes < _WORTH_SHARING:
            return self.local_const(tensor, hint)
        if (key := fingerprint(tensor)) not in self._weights:
            self._weights[key] = super().const(tensor, hint)
        elif self._weights[key].graph is not self._graph:
            move_initializer(self._weights[key], self._main)
        return self._weights[key]

    def local_const(self, tensor: ir.TensorProtocol, hint: str = "c") -> ir.Value:
        return self.shared(fingerprint(tensor), partial(super().const, tensor, hint))

    def round_trip(self, x: ir.Value, scale: float, zero_point: int, bits: int) -> ir.Value:
        """Quantize, then dequantize."""
        step, grid = np.float32(scale), self.ranges.grid(bits)
        if self.simulates:
            ends = (np.float32(end - zero_point) for end in (grid.lowest, grid.highest))
            return self.op(
                "Mul", self.op("Clip", self.op("Round", self.op("Div", x, step)), *ends), step
            )
        if grid.floating:  # Given a zero point, onnxruntime drops a Relu before it.
            kind = ir.DataType.from_numpy(np.dtype(FLOATS[bits])).value
            codes = self.op("QuantizeLinear", x, step, output_dtype=kind)
            return self.op("DequantizeLinear", codes, step)
        parameters = self.parameters(scale, zero_point, bits)
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, *parameters), *parameters)

    def codes(self, x: ir.Value, scale: float, zero_point: int, bits: int) -> ir.Value:
        """Quantize, for readers that need no DequantizeLinear."""
        return self.op("QuantizeLinear", x, *self.parameters(scale, zero_point, bits))

    def parameters(self, scale: float, zero_point: int, bits: int) -> tuple[Array, Array]:
        if self.target.signed and bits == 8:
            return np.array(scale, np.float32), np.array(zero_point - 128, np.int8)
        return np.array(scale, np.float32), np.array(zero_point, self._code_type(bits))

    def shared(self, key: Hashable, write: Callable[[], T]) -> T:
        """What `write` gave the first time, so that layers that read one tensor share its nodes."""
        if (self._graph, key) not in self._shared:
            self._shared[self._graph, key] = write()
        return cast("T", self._shared[self._graph, key])

    def constant_parameters(self, values: Array, bits: int) -> tuple[float, int]:
        low, high = float(values.min(initial=0)), float(values.max(initial=0))
        if not high - low < HUGE:
            # Masks saturate, far from the other values.
            return self.constant_parameters(_softened(values), bits)
        if values.size == 1 and high - low > self.target.least_range:
            # A power of two of steps gives a scalar back exactly, as an exponent must be.
            steps = (self.ranges.grid(bits).highest + 1) // 2
            return (high - low) / steps, steps if low < 0 and not self.target.symmetric else 0
        are_exact = values.size > 1 and high <= 1 and np.array_equal(values, exact_factors(values))
        return self.ranges.fit(low, 1 if are_exact else high, bits)

    def quantized_constant(self, values: Array, bits: int) -> ir.Value:
        scale, zero_point = self.constant_parameters(values, bits)
        with np.errstate(over="ignore"):
            codes = quantize(np.nan_to_num(values), scale, zero_point, self.ranges.grid(bits))
        if self.simulates:
            return self.const(np.asarray((codes - zero_point) * scale, np.float32))
        step, zero = self.parameters(scale, zero_point, bits)
        return self.op(
            "DequantizeLinear", (codes + (float(zero) - zero_point)).astype(zero.dtype), step, zero
        )

    def _code_type(self, bits: int) -> Any:
        if self.ranges.grid(bits).floating:
            return FLOATS[bits]
        return f"int{bits}" if self.target.symmetric else f"uint{bits}"

    def kernel_weight(self, weight: RoundedWeight, local: bool = False) -> ir.Value:
        """Behind a DequantizeLinear, which the runtime fuses into an integer kernel.

        `local` keeps all its constants in the reader's own graph.
        """
        if self.simulates:
            return self.stored_weight(weight)
        const = self.local_const if local else self.const
        codes, scale = const(weight.codes), ir.Tensor(np.asarray(weight.scale))
        if weight.zero_point is not None:
            zero = const(ir.Tensor(weight.zero_point, ir.DataType.UINT4))
            return self.op(
                "DequantizeLinear", codes, const(scale), zero, axis=0, block_size=weight.block
            )
        if weight.block:
            return self.op("DequantizeLinear", codes, const(scale), axis=0, block_size=weight.block)
        zeros = ir.Tensor(np.zeros(weight.scale.shape, weight.codes.dtype.numpy()))
        axis = {"axis": weight.axis} if weight.scale.ndim else {}
        return self.op("DequantizeLinear", codes, const(scale), const(zeros), **axis)

    def stored_weight(self, weight: RoundedWeight) -> ir.Value:
        """Behind Cast and Mul, which the runtime folds at load, so that it computes as before."""
        if weight.codes.dtype == ir.DataType.FLOAT16:
            return self.to_float(self.const(weight.codes))
        if self.target.only_dequantizes and not self.simulates:
            return self.kernel_weight(weight)
        trailing = len(weight.codes.shape) - 1 - weight.axis
        scale = weight.scale.reshape(-1, *[1] * trailing)
        return self.op("Mul", self.to_float(self.const(weight.codes)), scale)

    def to_float(self, x: ir.Value) -> ir.Value:
        return self.op("Cast", x, to=ir.DataType.FLOAT.value)

    def integer_bias(self, bias: Array, input_scale: float, weight_scale: Array) -> ir.Value:
        scale = np.asarray(np.float32(input_scale) * weight_scale)
        if scale.ndim and len(scale) != len(bias):
            # A grouped ConvTranspose has one scale for a channel of every group.
            scale = np.tile(scale, len(bias) // len(scale))
        codes = np.rint(bias.astype(np.float64) / scale).clip(-(2**31), 2**31 - 1)
        axis = {"axis": 0} if scale.ndim else {}
        return self.op("DequantizeLinear", codes.astype(np.int32), scale, **axis)


def _softened(values: Array) -> Array:
    ordinary = np.abs(values) < HUGE / 2
    return np.where(ordinary, values, np.sign(np.nan_to_num(values)) * -SOFT_MASK)
