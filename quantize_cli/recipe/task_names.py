"""The values of `--task` and `--decode`, which `--help` lists without loading a task or numpy."""

import pkgutil
from pathlib import Path

_KINDS = Path(__file__).parents[1] / "tasks" / "kinds"

TASK_NAMES = tuple(module.name for module in pkgutil.iter_modules([str(_KINDS)]))
LAYOUTS = ("yolox", "yolov5", "yolov8", "rtdetr", "detr")
"""The keys of `DECODERS`, in `tasks/boxes/decoders.py`."""
