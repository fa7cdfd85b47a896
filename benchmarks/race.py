"""Our result against each peer's that keeps the task score, timed head to head.

Speed-ups over float that were taken minutes apart differ by more than these results do.
"""

from collections.abc import Sequence
from functools import partial

from benchmarks import runtimes, tasks
from benchmarks.subjects import SUBJECTS, prepare
from benchmarks.trial import CORES, Trial
from benchmarks.workspace import FeedFolder, Record, Workspace

KEPT = 0.99
RACE_S = 8.0
LEAST_SPEEDUP = 1.2
"""A peer under this is not worth a race."""


def head_to_head(space: Workspace, model: str, ours: Trial, peers: Sequence[Trial]) -> Record:
    feed = FeedFolder(prepare(space, model).folder / "calibration")[0]
    ours.measure(space)
    own = partial(runtimes.load(ours.output(space), "cpu", CORES), feed)
    ratios = {}
    for peer in peers:
        row = peer.measure(space)
        if keeps_score(row, SUBJECTS[model].task) and row["speedup"] >= LEAST_SPEEDUP:
            theirs = partial(runtimes.load(peer.output(space), "cpu", CORES), feed)
            timing = runtimes.interleave(theirs, own, 0 if space.quick else RACE_S)
            ratios[peer.tool.title] = timing["speedup"]
    listed = (f"{ratios[title]:.3f}x {title}" for title in sorted(ratios, key=ratios.__getitem__))
    return {"ratios": "; ".join(listed) or "no such peer"}


def keeps_score(row: Record, task: tasks.Task) -> bool:
    if "error" in row:
        return False
    share = row["score"] / row["float_score"]
    return bool((1 / share if task is tasks.PERPLEXITY else share) >= KEPT)


def against(space: Workspace, model: str, ours: Trial, other: Trial) -> Record:
    """One of our files beside another of ours."""
    feed = FeedFolder(prepare(space, model).folder / "calibration")[0]
    row, base = ours.measure(space), other.measure(space)
    runs = (partial(runtimes.load(x.output(space), "cpu", CORES), feed) for x in (other, ours))
    timing = runtimes.interleave(next(runs), next(runs), 0 if space.quick else RACE_S)
    return row | {"default_db": base["sqnr_db"], "ratios": f"{timing['speedup']:.3f}x the default"}
