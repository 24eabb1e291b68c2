"""The threads of a fit."""

import ctypes
import os
import platform
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

from threadpoolctl import threadpool_limits

from pymc_lensing.data.validation import validate_integer

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


@dataclass(frozen=True)
class ThreadPool:
    """Threads for whole tasks, and for the evaluations that tasks wait on.

    Compiled graphs run without the interpreter's lock, so nothing is pickled or compiled again.
    """

    cores: int
    tasks: ThreadPoolExecutor
    evaluations: ThreadPoolExecutor
    owner: int = field(default_factory=threading.get_ident)

    def map_tasks[A, B](self, task: Callable[[A], B], items: Iterable[A]) -> list[B]:
        return list(self.tasks.map(task, items))

    def map_evaluations[A, B](self, evaluate: Callable[[A], B], items: Sequence[A]) -> list[B]:
        """For functions that wait on nothing. The owner takes part, as a thread is slow to wake."""
        pending, results, lock = enumerate(items), {}, threading.Lock()

        def take_item() -> tuple[int, A] | None:
            with lock:
                return next(pending, None)

        def drain() -> None:
            for i, item in iter(take_item, None):
                results[i] = evaluate(item)

        is_owner = (
            threading.get_ident() == self.owner
        )  # a task does not, or `cores` would be passed
        futures = [
            self.evaluations.submit(drain) for _ in range(min(self.cores, len(items)) - is_owner)
        ]
        if is_owner:
            drain()
        for future in futures:
            future.result()
        return [results[i] for i in range(len(items))]


def _retain_freed_memory() -> None:
    """Keep glibc from mapping and unmapping a likelihood's temporary arrays at every call.

    These are the largest values that its thresholds reach by themselves. Dask's nanny sets
    MALLOC_TRIM_THRESHOLD_, which pins them low and slows a fit by a quarter.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)


@contextmanager
def create_thread_pool(cores: int | None) -> Iterator[ThreadPool]:
    cores = validate_integer("cores", os.process_cpu_count() if cores is None else cores, 1)
    pool = ThreadPool(cores, ThreadPoolExecutor(cores), ThreadPoolExecutor(cores))
    _retain_freed_memory()
    with threadpool_limits(1):
        try:
            yield pool
        finally:  # after Ctrl-C, running tasks then fail at their next batch
            pool.evaluations.shutdown(wait=False, cancel_futures=True)
            pool.tasks.shutdown(cancel_futures=True)
