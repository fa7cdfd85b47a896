"""Reading the model and its samples, and finding how it is run and how it is judged."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import onnx

from quantize_cli.data.companions import setup_from
from quantize_cli.data.load import Pools, context_for, divided, open_pools
from quantize_cli.data.sample import Context, DataSource, Samples, UnfedInputs
from quantize_cli.drivers.driver import Driver
from quantize_cli.drivers.single_call import SingleCall
from quantize_cli.drivers.state import State, evident_states, named_states
from quantize_cli.drivers.stream import Streaming
from quantize_cli.errors import InputError
from quantize_cli.graph.edit import input_specs, spec_of
from quantize_cli.graph.load import Source, read_model
from quantize_cli.plan.outputs import independent_outputs, selected_outputs, suppressed_outputs
from quantize_cli.recipe.resolve import Recipe
from quantize_cli.runtime.session import Machine
from quantize_cli.runtime.versions import check_versions
from quantize_cli.tasks.choose import choose_task
from quantize_cli.tasks.task import Task, TaskSetup
from quantize_cli.verify.equivalence import witness_of


@dataclass(frozen=True)
class Workload:
    samples: Samples
    driver: Driver
    setup: TaskSetup
    task: Task[Any] | None
    """None where only the SQNR judges."""


def load_model(model: Path | onnx.ModelProto) -> Source:
    return read_model(model, check_versions)


def workload_for(
    source: Source,
    data: DataSource | None,
    eval_data: DataSource | None,
    recipe: Recipe,
    machine: Machine,
) -> Workload:
    model, asked = source.model, recipe.task
    outputs = tuple(map(spec_of, model.graph.outputs))
    context = context_for(input_specs(model), outputs, recipe.data, source.path)
    setup = replace(
        setup_from(context, asked, dict(model.metadata_props)),
        independent=independent_outputs(model),
        selected=selected_outputs(model),
        suppressed=suppressed_outputs(model),
    )
    choice = choose_task(asked.task, setup)
    context = replace(context, splits_pairs=choice.name == "embed")
    named = named_states(asked.state, context.inputs, outputs) if asked.state else ()
    pools, states = _opened(data, eval_data, context, named)
    if states and recipe.pruning.prune_tokens is not None:
        raise InputError("--prune-tokens does not work on a stream. Leave it out.")
    setup = replace(setup, streams=bool(states))
    judged = [spec for spec in outputs if spec.name not in {state.output for state in states}]
    unread = _unread([spec.name for spec in judged], asked.outputs)
    driver = Streaming(machine, unread, states=states) if states else SingleCall(machine, unread)
    task, feed = None, None if choice.name == "signal" else pools.first_feed()
    if feed is not None:
        answer = witness_of(model, feed, driver).answer
        task, note = choice.bound(setup, {n: y for n, y in answer.items() if n not in unread}, feed)
        context.notes.append(note)
    read = tuple(spec for spec in judged if spec.name not in unread)
    pools = replace(pools, context=replace(pools.context, outputs=read))
    return Workload(divided(pools, task), driver, setup, task)


def _opened(
    data: DataSource | None, eval_data: DataSource | None, context: Context, states: Sequence[State]
) -> tuple[Pools, Sequence[State]]:
    """Inputs for which the data has nothing are states, if outputs evidently feed them."""
    if not states:
        try:
            return open_pools(data, eval_data, context), ()
        except UnfedInputs as error:
            unfed = [spec for spec in context.inputs if spec.name in error.names]
            states = error.states or evident_states(unfed, context.outputs)
            is_spent = any(
                isinstance(x, Iterator) or hasattr(x, "get_next") for x in (data, eval_data)
            )
            if not states or is_spent or len(unfed) == len(context.inputs):
                raise
    carried = {state.input.name for state in states}
    fed = tuple(spec for spec in context.inputs if spec.name not in carried)
    context.notes.append(
        f"Run as a stream, with --state {' --state '.join(map(str, states))}. Each sample is a "
        "whole sequence, which each model starts from zeros and runs on its own state."
    )
    return open_pools(data, eval_data, replace(context, inputs=fed, sequences=True)), states


def _unread(names: Sequence[str], globs: Sequence[str]) -> frozenset[str]:
    unread = set(names if globs else ())
    for glob in globs:
        matches = [name for name in names if name == glob or fnmatchcase(name, glob)]
        if not matches:
            raise InputError(
                f"--outputs {glob}: matches no output that can be judged. "
                f"Those are {', '.join(names[:12])}."
            )
        unread.difference_update(matches)
    return frozenset(unread)
