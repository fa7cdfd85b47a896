"""Reading the model and its samples, and finding how it is run and how it is judged."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from quantize_cli.data.fresh_states import fresh_states, in_sequences
from quantize_cli.data.load import Pools, context_for, divided, open_pools
from quantize_cli.data.sample import Context, DataSource, Samples, UnfedInputs
from quantize_cli.data.shaping.towers import tower_inputs
from quantize_cli.drivers.decoder import cache_windows, is_cache, present_of
from quantize_cli.drivers.driver import Driver
from quantize_cli.drivers.generation import Generation
from quantize_cli.drivers.loops.causal import Causal
from quantize_cli.drivers.single_call import SingleCall
from quantize_cli.drivers.state import State, evident_states, named_states
from quantize_cli.drivers.stream import Streaming
from quantize_cli.drivers.towers import TowersInOneFile, TowersInTwoFiles, vector_outputs
from quantize_cli.drivers.user_function import USERS_LOOP
from quantize_cli.errors import InputError
from quantize_cli.folder.source import FolderSource, read_folder
from quantize_cli.graph.edit import input_specs, spec_of
from quantize_cli.graph.load import Source, read_model
from quantize_cli.graph.optional_inputs import has_default
from quantize_cli.graph.parts import is_joined
from quantize_cli.hub.download import downloaded
from quantize_cli.numerics.tensors import TensorSpec
from quantize_cli.plan.outputs import (
    independent_outputs,
    selected_outputs,
    sigmoid_outputs,
    suppressed_outputs,
)
from quantize_cli.recipe.files import is_checkpoint, is_folder, is_hub_name
from quantize_cli.recipe.resolve import Recipe
from quantize_cli.runtime.session import Machine
from quantize_cli.runtime.versions import check_versions
from quantize_cli.stages.export import exported
from quantize_cli.stages.loops import (
    USERS_INPUTS,
    cache_sizes_of,
    files_of,
    generation_driver,
    loop_of,
    models_of,
    user_driver,
)
from quantize_cli.stages.own_samples import own_samples, with_scribe
from quantize_cli.stages.resume import DiskNeed
from quantize_cli.tasks.choose import HEADLESS, choose_task
from quantize_cli.tasks.companions import setup_from
from quantize_cli.tasks.labels.choose import choose_scoring
from quantize_cli.tasks.task import Task, TaskSetup
from quantize_cli.verify.equivalence import reference_for

_SPELLED = ("ctc", "lm", "rank", "span", "tag")  # The tasks whose answers a tokenizer spells.


class Workload(NamedTuple):
    samples: Samples
    driver: Driver
    setup: TaskSetup
    task: Task[Any] | None
    """None where only the SQNR judges."""


def load_model(
    model: Path | onnx.ModelProto,
    every_file: bool = False,
    unwanted: Collection[Path] = (),
    files: Mapping[str, Path] | None = None,
    revision: str | None = None,
    disk: DiskNeed | None = None,
) -> Source:
    """With `disk`, there must be room for a whole run. The others are those of `read_folder`."""

    def admit(proto: onnx.ModelProto, label: str) -> None:
        check_versions(proto, label)
        if disk is not None:
            disk.admit(proto, label)

    read = partial(read_model, admit=admit)
    is_name = isinstance(model, Path) and is_hub_name(model)
    if revision is not None and not is_name:
        raise InputError(
            "--revision is for a Hugging Face name, and the model is none. Leave it out."
        )
    if not (isinstance(model, Path) and is_folder(model)):
        return read(model)
    folder = downloaded(model.as_posix(), revision, every_file) if is_name else model
    if is_checkpoint(folder):
        source = exported(folder, str(model), partial(read_model, admit=check_versions), unwanted)
    else:
        source = read_folder(folder, read, every_file, unwanted, files)
    fetched = f"From the Hugging Face hub, at commit {folder.name[:12]}."
    return replace(source, label=str(model), notes=(*[fetched] * is_name, *source.notes))


def workload_for(
    source: Source,
    data: DataSource | None,
    eval_data: DataSource | None,
    recipe: Recipe,
    machine: Machine,
) -> Workload:
    is_users = recipe.task.driver is not None
    kind, parts = None if is_users else loop_of(source), models_of(source)
    loop = USERS_LOOP if is_users else kind.loop if kind else None
    inputs = kind.sample_inputs(parts) if kind else sum(map(input_specs, parts.values()), ())
    inputs = USERS_INPUTS if is_users else inputs
    outputs = () if loop else tuple(map(spec_of, source.model.graph.outputs))
    context = replace(
        context_for(inputs, outputs, recipe.data, source.path),
        loop=loop,
        named=source.path and Path(source.label),
        has_towers=not loop and _has_towers(inputs, outputs),
        metadata=source.model.metadata_props,
        optional=()
        if loop
        else tuple(map(spec_of, filter(has_default, source.model.graph.inputs))),
    )
    if isinstance(source, FolderSource):
        context.notes.extend(source.notes)
        context.warnings.extend(source.warnings)
    opened = _of_many_calls if loop else _of_one_file
    found = opened(source, data, eval_data, recipe, machine, context)
    if source.path is None:
        return found
    # The folder of a download or an export means nothing to the user.
    notes = tuple(x.replace(str(source.path), source.label) for x in found.samples.notes)
    return found._replace(samples=replace(found.samples, notes=notes))


def _has_towers(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> bool:
    flat = [spec.name for spec in outputs if spec.shape is None or len(spec.shape) == 2]
    return all(tower_inputs(inputs)) and len(vector_outputs(flat)) == 2


def _of_many_calls(
    source: Source,
    data: DataSource | None,
    eval_data: DataSource | None,
    recipe: Recipe,
    machine: Machine,
    context: Context,
) -> Workload:
    asked = recipe.task
    _refuse_single_call_options(recipe)
    driver: Driver
    if asked.driver is not None:
        driver = user_driver(source, asked.driver, machine)
    elif kind := loop_of(source):
        driver = generation_driver(kind, source, context, machine)
    if isinstance(driver, Causal):
        driver = with_scribe(driver, source, recipe, context)
        context = replace(context, writer=partial(own_samples, driver, source, recipe, context))
    pools, setup = open_pools(data, eval_data, context), setup_from(context, asked, {})
    task = None
    if (feed := pools.first_feed()) is not None:
        answer = reference_for(source.model, feed, driver).answer
        driver = replace(driver, unread=_unread(list(answer), asked.outputs))
        setup = replace(setup, writes_text="text" in answer)
        if (choice := choose_task(asked.task, setup)).name != "signal":
            read = {name: y for name, y in answer.items() if name not in driver.unread}
            task, note = choice.bound(setup, read, feed)
            context.notes.append(note)
    if isinstance(driver, Generation):
        driver = replace(driver, judges_words=task is not None and task.reads_text)
    return Workload(_divided(pools, task), driver, setup, task)


def _refuse_single_call_options(recipe: Recipe) -> None:
    target = recipe.format.target
    given = {
        "--state": recipe.task.state,
        "--outputs": recipe.task.outputs and recipe.task.driver is None,
        "--prune-tokens": recipe.pruning.prune_tokens is not None,
        f"--target {target.name}, with its static shapes,": target.static_shapes,
    }
    if flag := next(filter(given.get, given), None):
        raise InputError(
            f"{flag} is for one file at a time, and not for a loop, two towers or --driver. "
            "Leave it out, or pass one .onnx file."
        )


def _of_one_file(
    source: Source,
    data: DataSource | None,
    eval_data: DataSource | None,
    recipe: Recipe,
    machine: Machine,
    context: Context,
) -> Workload:
    model, asked, outputs = source.model, recipe.task, context.outputs
    if any(is_cache(spec.name) for spec in context.inputs):
        sizes = cache_sizes_of(source, context)
        context = replace(context, inputs=tuple(map(sizes.applied, context.inputs)))
    setup = replace(
        setup_from(context, asked, dict(model.metadata_props)),
        independent=independent_outputs(model),
        selected=selected_outputs(model),
        suppressed=suppressed_outputs(model),
        sigmoids=sigmoid_outputs(model),
    )
    choice = choose_task(asked.task, setup)
    # A model with no head gives nothing for a pair, unless the user says that it gets one.
    is_headless = all(HEADLESS.search(spec.name) for spec in outputs)
    splits = choice.name == "embed" or (is_headless and not recipe.data.text_column)
    context = replace(context, splits_pairs=splits)
    context.used.update(["tokenizer"] * (choice.name in _SPELLED))
    named = named_states(asked.state, context.inputs, outputs) if asked.state else ()
    pools, states = _opened(data, eval_data, context, named)
    if states and recipe.pruning.prune_tokens is not None:
        raise InputError("--prune-tokens does not work on a stream. Leave it out.")
    setup = replace(setup, streams=bool(states))
    judged = [spec for spec in outputs if spec.name not in {state.output for state in states}]
    unread = _unread([spec.name for spec in judged], asked.outputs)
    driver: Driver = SingleCall(machine, unread, frozenset(map(present_of, cache_windows(model))))
    if is_joined(model):
        _refuse_single_call_options(recipe)
        driver = TowersInTwoFiles(machine, unread, files=files_of(source))
    elif context.has_towers:
        driver = TowersInOneFile(machine, unread)
    driver = Streaming(machine, unread, states=states) if states else driver
    task, feed = None, None if choice.name == "signal" else pools.first_feed()
    if feed is not None:
        answer = reference_for(model, feed, driver.briefly()).answer
        task, note = choice.bound(setup, {n: y for n, y in answer.items() if n not in unread}, feed)
        if task or is_headless:
            context.notes.append(note)
        else:  # An SQNR can be high while the job is ruined.
            context.warnings.append(f"{note} To accept the SQNR, give --task signal.")
    if unfed := context.optional and [
        x.name for x in context.optional if x.name not in (pools.first_feed() or ())
    ]:
        context.notes.append(
            f"Optional inputs, such as {unfed[0]}, can still be fed. They were calibrated and "
            "checked at their defaults: give samples that have them, to cover other values."
        )
    read = tuple(spec for spec in judged if spec.name not in unread)
    pools = replace(pools, context=replace(pools.context, outputs=read))
    return Workload(_divided(pools, task), driver, setup, task)


def _divided(pools: Pools, task: Task[Any] | None) -> Samples:
    pools = replace(pools, context=replace(pools.context, in_lists=bool(task and task.in_lists)))
    return divided(pools, partial(choose_scoring, task), has_task=task is not None)


def _opened(
    data: DataSource | None, eval_data: DataSource | None, context: Context, states: Sequence[State]
) -> tuple[Pools, Sequence[State]]:
    """Inputs that get nothing, or only zeros, are states if outputs evidently feed them."""
    if not states:
        try:
            pools = open_pools(data, eval_data, context)
        except UnfedInputs as error:
            unfed = [spec for spec in context.inputs if spec.name in error.names]
            states = error.states or evident_states(unfed, context.outputs)
            is_spent = any(
                isinstance(x, Iterator) or hasattr(x, "get_next") for x in (data, eval_data)
            )
            if not states or is_spent or len(unfed) == len(context.inputs):
                raise
        else:
            if states := fresh_states(pools):
                joined = "The state is zero in every sample, so neighbouring samples were joined."
                context.notes.extend((joined, _streamed(states)))
            return in_sequences(pools, states) if states else pools, states
    carried = {state.input.name for state in states}
    fed = tuple(spec for spec in context.inputs if spec.name not in carried)
    context.notes.append(_streamed(states))
    return open_pools(data, eval_data, replace(context, inputs=fed, sequences=True)), states


def _streamed(states: Sequence[State]) -> str:
    return (
        f"Run as a stream, with --state {' --state '.join(map(str, states))}. Each sample is a "
        "whole sequence, which each model starts from zeros and runs on its own state."
    )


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
