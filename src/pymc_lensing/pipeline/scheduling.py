"""Lenses on a Dask cluster, whose own failures are told from theirs."""

import queue
import time
from argparse import Namespace
from collections.abc import Generator, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from pymc_lensing.pipeline.catalogue import Entry
from pymc_lensing.pipeline.results_table import Row, build_failure_rows
from pymc_lensing.pipeline.worker import fit_lens

_POLL_INTERVAL = 1.0  # seconds
_REPLY_TIMEOUT, _MAX_SILENCE = 3.0, 60.0  # seconds, for one request and for all to the scheduler
_LOST_SCHEDULER = "the connection to the Dask scheduler was lost"
_MAX_QUEUED_COUNT = 1000  # beyond two for each thread, so that any catalogue fits in the scheduler
_MAX_RESUBMISSION_COUNT = 50  # of one lens, with none finishing between


class ClusterError(ConnectionError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause}. Finished lenses are saved and no other row was changed: "
            "repeat the command to resume"
        )


class LensQueue:
    """attempt_directory: an empty directory that the workers can see."""

    def __init__(self, client: Any, attempt_directory: Path, worker_timeout: float) -> None:
        self._client, self._attempt_directory = client, attempt_directory
        self._worker_timeout, self._last_worker_time = worker_timeout, time.monotonic()
        self._missed_reply_count, self._has_had_worker = 0, False
        self._running: dict[Any, tuple[Entry, Namespace]] = {}
        self._finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._resubmission_counts: dict[str, int] = {}

    def _count_threads(self) -> int:
        """Return the cluster's number of threads, or raise if it has failed."""
        silence = self._missed_reply_count * _REPLY_TIMEOUT
        if self._client.status != "running" or silence > max(self._worker_timeout, _MAX_SILENCE):
            raise ClusterError(_LOST_SCHEDULER)
        try:
            thread_count = sum(self._client.nthreads(callback_timeout=_REPLY_TIMEOUT).values())
        except OSError, RuntimeError, AttributeError:  # the last two while the client closes
            self._missed_reply_count += 1
            return 0
        self._missed_reply_count = 0
        self._has_had_worker |= thread_count > 0
        has_queued_jobs = getattr(self._client.cluster, "requested", None)
        if thread_count or (has_queued_jobs and not self._has_had_worker):
            self._last_worker_time = time.monotonic()
        elif time.monotonic() - self._last_worker_time > self._worker_timeout:
            raise ClusterError(
                f"the cluster has had no worker for {self._worker_timeout:g} s (--worker-timeout)"
            )
        return int(thread_count)

    def _submit(self, entry: Entry, options: Namespace) -> None:
        attempt_file = self._attempt_directory / entry.output_directory.name
        try:
            future = self._client.submit(fit_lens, options, attempt_file, pure=False)
        except Exception as error:  # a closed client raises the base class
            raise ClusterError(_LOST_SCHEDULER) from error
        self._running[future] = entry, options
        future.add_done_callback(self._finished.put)

    def _collect(self, future: Any) -> Iterator[tuple[Entry, list[Row]]]:
        from distributed import KilledWorker

        entry, options = self._running.pop(future)
        try:
            outcome = future.result(timeout=_POLL_INTERVAL + self._worker_timeout)
        except (KilledWorker, TimeoutError) as error:  # the latter if its result died with a worker
            count = self._resubmission_counts[entry.name] = (
                self._resubmission_counts.get(entry.name, 0) + 1
            )
            if count > _MAX_RESUBMISSION_COUNT:
                raise ClusterError("the workers keep dying before they start a fit") from error
            self._submit(entry, options)
            return
        except Exception as error:
            if future.status == "error":
                raise ClusterError(f"a worker cannot run a fit: {error}") from error
            raise ClusterError(_LOST_SCHEDULER) from error
        finally:
            future.release()
        self._resubmission_counts.clear()
        is_failure = isinstance(outcome, str)
        yield entry, build_failure_rows(entry.row.location, outcome) if is_failure else outcome

    def fit_entries(self, entries: list[Entry]) -> Generator[tuple[Entry, list[Row]]]:
        """Yield each lens with its rows as it ends."""
        waiting = iter(entries)
        try:
            while True:
                free_count = _MAX_QUEUED_COUNT + 2 * self._count_threads() - len(self._running)
                for entry in (taken := list(islice(waiting, max(free_count, 0)))):
                    try:
                        options = entry.options()
                    except (ValueError, OSError) as error:
                        yield entry, build_failure_rows(entry.row.location, str(error))
                    else:
                        self._submit(entry, options)
                if not self._running and not taken:
                    return
                with suppress(queue.Empty):
                    yield from self._collect(self._finished.get(timeout=_POLL_INTERVAL))
                while not self._finished.empty():
                    yield from self._collect(self._finished.get())
        finally:
            for future in self._running:
                future.release()
