"""Work spread over threads, with results in order so that they never depend on timing."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from threadpoolctl import threadpool_limits

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

MOST_WORKERS = 8
"""Each worker holds one sample's tensors or one layer's weights, so memory sets this limit."""


def ordered_map(
    work: Callable[[Item], Outcome], items: Iterable[Item], threads: int
) -> Iterator[Outcome]:
    workers = min(threads, MOST_WORKERS)
    pending: deque[Future[Outcome]] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        with threadpool_limits(1):
            for item in items:
                pending.append(pool.submit(work, item))
                if len(pending) > workers + 1:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
