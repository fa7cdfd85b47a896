"""Inference sessions."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from quantize_cli.errors import InputError, ToolError
from quantize_cli.graph.imitations import IMITATED, Imitation
from quantize_cli.graph.optional_inputs import restore_defaults
from quantize_cli.graph.store import ModelFile
from quantize_cli.numerics.padding import READ
from quantize_cli.numerics.tensors import Feed, TensorSpec
from quantize_cli.runtime.qnn import QNN, require_qnn, use_qnn
from quantize_cli.support.heap import release_freed_memory
from quantize_cli.support.parallel import MOST_WORKERS

CPU = "CPUExecutionProvider"
_NEED_CUDA = ("CUDAExecutionProvider", "TensorrtExecutionProvider")

Optimize = Literal["all", "fused", "exact", "device", "none"] | Imitation
"""With "exact", Q/DQ is computed as written, in float, and never in an integer kernel.
"fused" picks the kernels that "all" does, but spends no time on laying out their weights.
An imitation is "exact" on a rewritten graph, so it needs a model in memory.
"device" runs on the machine's plugin, and leaves no node to the CPU."""


class RunError(ToolError):
    """onnxruntime refused a model or a feed. Callers know whose fault that is."""


@dataclass(frozen=True)
class Machine:
    """Where sessions run."""

    provider: str = CPU
    threads: int = 1
    device: str | None = None
    """A plugin's provider. It runs only a finished model, and the CPU all else."""

    @classmethod
    def choose(cls, provider: str = "cpu", threads: int | None = None) -> Machine:
        available = ort.get_available_providers()
        wanted = provider.lower().removesuffix("executionprovider") + "executionprovider"
        found = [name for name in available if name.lower() == wanted]
        cores = threads or _usable_cores()
        if wanted == QNN.lower():
            require_qnn()
            return cls(CPU, cores, QNN)
        if not found:
            raise InputError(
                f"--provider {provider}: this onnxruntime has only {', '.join(available)}. "
                "Choose one of those, or install a build that has it, such as onnxruntime-gpu."
            )
        if found[0] in _NEED_CUDA:  # Finds the libraries that pip or torch installed.
            ort.preload_dlls()
        return cls(found[0], cores)


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Session:
    """A loaded model. `run` may be called from several threads at once."""

    def __init__(
        self,
        model: ir.Model | Path,
        machine: Machine,
        optimize: Optimize = "all",
        *,
        save_optimized: tuple[Path, Path] | None = None,
        side_by_side: bool = False,
        packs: bool = True,
    ) -> None:
        options = _session_options(machine, optimize, save_optimized)
        if optimize == "fused" or not packs:
            options.add_session_config_entry("session.disable_prepacking", "1")
        # A pattern is one more block for each run at once, beside what the first runs left.
        options.enable_mem_pattern = not side_by_side
        if optimize in IMITATED and not isinstance(model, Path):
            model = IMITATED[optimize].rewrite(model)
        providers = use_qnn(options) if optimize == "device" else [machine.provider]
        file = model if isinstance(model, Path) else ModelFile(restore_defaults(ir.to_proto(model)))
        path = str(file if isinstance(file, Path) else file.path)
        self._file = file
        release_freed_memory()
        try:
            self._session = ort.InferenceSession(path, options, providers, enable_fallback=False)
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise RunError(_reason(error).replace(path, "the model")) from error
        if providers and machine.provider not in self._session.get_providers():
            raise InputError(
                f"--provider {machine.provider} is installed but did not start. "
                "Check its driver and libraries, or leave the option out to use the CPU."
            )
        self.output_names = [output.name for output in self._session.get_outputs()]
        self._halves = [spec.name for spec in self.inputs if spec.dtype == np.float16]

    @property
    def native(self) -> Any:
        """onnxruntime's own object, for a user's code to ask about the model."""
        return self._session

    @cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return tuple(
            TensorSpec(x.name, _numpy_type(x.type), tuple(x.shape))
            for x in self._session.get_inputs()
        )

    def run(self, feed: Feed, names: Sequence[str] | None = None) -> Feed:
        names = self.output_names if names is None else list(names)
        feed = {name: x for name, x in feed.items() if name != READ}
        # A result may keep its cache in float16, and is tried on the calls that its source got.
        feed |= {x: feed[x].astype(np.float16, copy=False) for x in self._halves if x in feed}
        try:
            return dict(zip(names, self._session.run(names, feed), strict=True))
        except Exception as error:
            raise RunError(_reason(error)) from error


def _session_options(
    machine: Machine, optimize: Optimize, save_optimized: tuple[Path, Path] | None
) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = machine.threads
    # An idle session's spinning threads would take cores from the next session, or from numpy.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if optimize == "none":
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if optimize == "fused":
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    if optimize in ("exact", *IMITATED):
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    if save_optimized is not None:
        options.optimized_model_filepath = str(save_optimized[0])
        data_file = "session.optimized_model_external_initializers_file_name"
        options.add_session_config_entry(data_file, save_optimized[1].name)
    return options


def _numpy_type(name: str) -> np.dtype[Any]:
    """From onnxruntime's names, such as "tensor(float)"."""
    known = ir.DataType.__members__.get(name.removeprefix("tensor(").removesuffix(")").upper())
    return np.dtype(object) if known is None else known.numpy()


def _reason(error: Exception) -> str:
    return " ".join(str(error).split("] : ", 1)[-1].split())


def worker_session(model: ir.Model | Path, machine: Machine, optimize: Optimize = "all") -> Session:
    """A session for many samples, which side by side use the cores better than one sample can."""
    threads = math.ceil(machine.threads / MOST_WORKERS)
    return Session(model, replace(machine, threads=threads), optimize, side_by_side=True)
