"""Which task judges a model: the one named, or one for which there is hard evidence."""

import contextlib
import importlib
import re
from dataclasses import dataclass, replace
from typing import Any

from quantize_cli.data.preprocess.embedder import Embedder
from quantize_cli.errors import InputError
from quantize_cli.numerics.tensors import Feed
from quantize_cli.recipe.task_names import TASK_NAMES
from quantize_cli.tasks import kinds
from quantize_cli.tasks.boxes.decoders import layout_flags
from quantize_cli.tasks.task import Task, TaskSetup

HEADLESS = re.compile("hidden_state|embed|pooler_output", re.IGNORECASE)


@dataclass(frozen=True)
class TaskChoice:
    name: str = "signal"
    evidence: str | None = None
    """Where the user did not name it."""

    def bound(self, setup: TaskSetup, answer: Feed, feed: Feed) -> tuple[Task[Any] | None, str]:
        """The task, set up for the outputs of one sample, and what to tell the user of it."""
        try:
            task = task_named(self.name)(setup, answer, feed)
        except InputError as error:
            if self.evidence is None:
                raise
            return None, f"Judged by SQNR, although {self.evidence}: {error}"
        # An export may leave out the head that its config names.
        if self.evidence and not task.reads_features and HEADLESS.search(task.outputs[0]):
            return None, f"Judged by SQNR, although {self.evidence}: the model gives only features."
        because = f", because {self.evidence}" if self.evidence else ""
        reads = " ".join(filter(None, (", ".join(task.outputs), task.detail)))
        return task, f"Judged as --task {self.name}{because}. It reads {reads}."


def task_named(name: str) -> type[Task[Any]]:
    task: type[Task[Any]] = importlib.import_module(f"{kinds.__name__}.{name}").TASK
    return task


def choose_task(asked: str, setup: TaskSetup) -> TaskChoice:
    if asked != "auto":
        return TaskChoice(asked)
    # A config describes the models of a loop, and not what the loop makes of their outputs.
    setup = replace(setup, config={}, embedder=Embedder()) if setup.loop else setup
    for name in TASK_NAMES:
        if evidence := task_named(name).evidence(setup):
            return TaskChoice(name, evidence)
    return TaskChoice()


def likely_flags(setup: TaskSetup, answer: Feed, feed: Feed) -> list[str]:
    flags = []
    for name in TASK_NAMES:
        with contextlib.suppress(InputError):
            flags.append(task_named(name)(setup, answer, feed).suggestion(answer, feed))
    return [flag for flag in flags if flag] or list(layout_flags(answer, feed))
