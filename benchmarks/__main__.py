"""The benchmark's command line."""

import compileall
import platform
import re
from functools import partial
from importlib.metadata import version
from pathlib import Path

import click

from benchmarks import page
from benchmarks.listings import Listing
from benchmarks.subjects import SUBJECTS
from benchmarks.suites import SUITES, Row
from benchmarks.trial import CORES
from benchmarks.workspace import FOLDER, ROOT, Workspace, noting_failure

TOOLS = sorted({item.name for suite in SUITES.values() for item in suite.rows})
STAGES = ("build", "quality", "speed")


@click.command()
@click.option("--data", type=FOLDER(exists=True), required=True, help="See docs/benchmarking.md.")
@click.option("--sources", type=FOLDER(exists=True), help="For whole jobs and real runtimes.")
@click.option("--exports", type=FOLDER(exists=True), help="For folders.")
@click.option("--work", type=FOLDER(), default=ROOT / "benchmarks/work", help="Models and cache.")
@click.option("--suite", type=click.Choice(SUITES), multiple=True)
@click.option("--model", type=click.Choice(SUBJECTS), multiple=True)
@click.option("--tool", type=click.Choice(TOOLS), multiple=True)
@click.option("--redo", type=click.Choice(STAGES), multiple=True, help="Ignore a stage's cache.")
@click.option("--quick", is_flag=True, help="A few samples, to test the benchmark itself.")
def main(
    data: Path,
    sources: Path | None,
    exports: Path | None,
    work: Path,
    suite: tuple[str, ...],
    model: tuple[str, ...],
    tool: tuple[str, ...],
    redo: tuple[str, ...],
    quick: bool,
) -> None:
    """Measure what is missing or out of date, and update docs/benchmarks.jsonl and its page."""
    absent = [name for name in ("photos", "text", "speech", "models") if not (data / name).is_dir()]
    if absent:
        raise click.UsageError(f"{data} lacks {', '.join(absent)}: see docs/benchmarking.md.")
    space, machine = (
        Workspace(data, work, quick, frozenset(redo), sources, exports),
        describe_machine(),
    )
    chosen = [
        (name, item)
        for name in suite or SUITES
        for item in SUITES[name].rows
        if (not model or item.model in model) and (not tool or item.name in tool)
    ]
    lacking = {name: why for name, item in chosen if (why := _lacks(item, space))}
    for name, why in lacking.items():
        click.echo(f"Leaving out {name}: {why}.")
    chosen = [(name, item) for name, item in chosen if name not in lacking]
    if not chosen:
        raise click.UsageError("No row has that suite, model and tool.")
    _claim_cache(space, machine)
    folder = space.results if quick else page.PAGE.parent  # A quick run's figures mean nothing.
    compileall.compile_dir(ROOT / "quantize_cli", quiet=1)  # As pip has done for the peers.
    try:
        for index, (name, item) in enumerate(sorted(chosen, key=lambda pair: pair[1].last), 1):
            measured = noting_failure(partial(item.measure, space))()
            for x in page.save(folder, name, item, measured, machine):
                summary = ", ".join(f"{key} {cell}" for key, cell in x["figures"].items())
                click.echo(f"[{index}/{len(chosen)}] {name}: {x['model']} {x['tool']}: {summary}")
    finally:
        click.echo(f"Wrote {page.publish(folder)}")


def _claim_cache(space: Workspace, machine: str) -> None:
    """A figure that another processor left in the cache would be published as this one's."""
    own = {"processor": machine.partition(", onnxruntime")[0]}
    first = space.stage("machine", space.results, None, lambda: own)
    if first != own:
        raise click.UsageError(
            f"{space.results} was measured on {first['processor']}: give another --work."
        )


def _lacks(item: Row, space: Workspace) -> str | None:
    if not isinstance(item, Listing):
        return None
    absent = [name for name in item.folders if getattr(space, name) is None]
    return "it has no quick form" if space.quick else f"it needs --{absent[0]}" if absent else None


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    named = re.search(r"model name\s*: (.*)", text)
    processor = named[1] if named else platform.machine()
    if "avx2" in text:
        processor += ", VNNI" if "vnni" in text else ", AVX2 without VNNI"
    return f"{processor}, {CORES} cores, onnxruntime {version('onnxruntime')}"


if __name__ == "__main__":
    main()
