"""How answers are read. A task is a file here that names its class `TASK`."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from quantize_cli.tasks.task import Task


def task_named(name: str) -> type[Task]:
    task: type[Task] = importlib.import_module(f"{__name__}.{name}").TASK
    return task
