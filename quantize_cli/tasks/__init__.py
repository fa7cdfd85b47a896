"""How answers are read. Each file in `kinds/` is a task, and names its class `TASK`."""

from __future__ import annotations

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

from quantize_cli.tasks import kinds

if TYPE_CHECKING:
    from quantize_cli.tasks.task import Task

TASK_NAMES = tuple(module.name for module in pkgutil.iter_modules(kinds.__path__))
LAYOUTS = ("yolox", "yolov5", "yolov8", "rtdetr", "detr")
"""The keys of `DECODERS`, in `boxes/decoders.py`. Here, `--help` can list them without numpy."""


def task_named(name: str) -> type[Task[Any]]:
    task: type[Task[Any]] = importlib.import_module(f"{kinds.__name__}.{name}").TASK
    return task
