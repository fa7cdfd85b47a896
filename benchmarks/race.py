"""Our result against each fast peer's, timed head to head.

Speed-ups over float that were taken minutes apart differ by more than these results do.
"""

from collections.abc import Sequence
from functools import partial

from benchmarks import runtimes, tasks
from benchmarks.subjects import SUBJECTS, prepare
from benchmarks.trial import CORES, Trial
from benchmarks.workspace import FeedFolder, Record, Workspace

KEPT = 0.99
LOSES = "†"
RACE_S = 6.0
LEAST_SPEEDUP = 1.2
"""A peer under this is not worth a race."""


def head_to_head(space: Workspace, model: str, ours: Trial, peers: Sequence[Trial]) -> Record:
    feed, row = FeedFolder(prepare(space, model).folder / "calibration")[0], ours.measure(space)
    own = partial(runtimes.load(ours.output(space), "cpu", CORES), feed)
    ratios = {}
    for peer in peers:
        figures = peer.measure(space)
        if figures.get("speedup", 0) >= LEAST_SPEEDUP:
            theirs = partial(runtimes.load(peer.output(space), "cpu", CORES), feed)
            timing = runtimes.interleave(theirs, own, 0 if space.quick else RACE_S)
            mark = "" if keeps_score(figures, SUBJECTS[model].task) else LOSES
            ratios[peer.tool.title + mark] = timing["speedup"]
    listed = (f"{ratios[title]:.3f}x {title}" for title in sorted(ratios, key=ratios.__getitem__))
    return row | {"ratios": "; ".join(listed) or "no such peer"}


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
