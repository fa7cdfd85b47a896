"""All that a run works from. No stage sees it: each is handed the parts that it uses."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from quantize_cli.data.sample import Samples
from quantize_cli.drivers.driver import Driver
from quantize_cli.emit.provenance import CHOICES_KEY, record_of
from quantize_cli.graph.load import Source
from quantize_cli.recipe.resolve import Recipe
from quantize_cli.runtime.processor import processor_kind
from quantize_cli.search.saved import Saved
from quantize_cli.stages.resume import checkpoint_for
from quantize_cli.support.lazy import Memo
from quantize_cli.tasks.task import Task, TaskSetup
from quantize_cli.verify.check import Check
from quantize_cli.verify.stand_in import checking_machine


@dataclass(frozen=True)
class Job:
    source: Source
    samples: Samples
    recipe: Recipe
    driver: Driver
    setup: TaskSetup = field(default_factory=TaskSetup)
    task: Task[Any] | None = None
    saved: Saved | None = None
    variant: str | None = None
    shared: Memo = field(default_factory=Memo)
    """What the variants of one model work out only once."""

    @cached_property
    def check(self) -> Check:
        recipe = self.recipe
        machine = checking_machine(recipe.format.target, self.driver.machine)
        driver = replace(self.driver, machine=machine)
        checkpoint = checkpoint_for(self.source, recipe)
        if checkpoint.folder:
            checkpoint = checkpoint.within(self.record(), self.variant, processor_kind())
        how = driver, self.setup, self.task, recipe
        return Check(self.source, self.samples, *how, self.shared, checkpoint)

    def record(self) -> dict[str, str]:
        provider = self.driver.machine.provider
        task = self.task.name if self.task else self.recipe.options.task
        options = replace(self.recipe.options, task=task)
        chosen = {CHOICES_KEY: self.saved.sha256} if self.saved else {}
        return record_of(options, self.source, self.samples, provider) | chosen
