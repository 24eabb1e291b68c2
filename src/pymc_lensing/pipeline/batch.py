"""A catalogue of lenses, fitted on Dask."""

import logging
import os
import shutil
import time
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from pymc_lensing.data.validation import validate_integer, validate_positive_number
from pymc_lensing.pipeline.catalogue import read_catalogue
from pymc_lensing.pipeline.locking import lock_output_directory
from pymc_lensing.pipeline.options import DEFAULT_WORKER_TIMEOUT
from pymc_lensing.pipeline.results_table import ResultsTable, Row, build_frame
from pymc_lensing.pipeline.scheduling import LensQueue
from pymc_lensing.sampling.progress import create_progress_bars

_ATTEMPT_PREFIX = ".pymc-lensing-attempts-"
_LOCAL_CLUSTER_CONFIG = {
    # The profiler would keep an hour of our deep call stacks, megabytes for each lens.
    "distributed.worker.profile.enabled": False,
    # After this time the cluster closes a nanny, even one that is restarting its worker.
    "distributed.deploy.lost-worker-timeout": "3650 days",
}


def _connect(scheduler: Any, cores: int | None, lens_count: int, stack: ExitStack) -> Any:
    try:
        from dask import config
        from dask.system import CPU_COUNT
        from distributed import Client, LocalCluster
    except ImportError:
        raise ValueError("batch needs Dask: pip install 'pymc-lensing[batch]'") from None
    if isinstance(scheduler, Client):
        return scheduler
    if scheduler is None:
        core_count = validate_integer("cores", CPU_COUNT if cores is None else cores, 1)
        stack.enter_context(config.set(_LOCAL_CLUSTER_CONFIG))
        cluster = LocalCluster(
            n_workers=min(core_count, lens_count), threads_per_worker=max(core_count // lens_count, 1),
            host="127.0.0.1", dashboard_address=None, memory_limit=0, silence_logs=logging.CRITICAL,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # or a second batch would warn
        )  # fmt: skip
        scheduler = stack.enter_context(cluster)
    return stack.enter_context(Client(scheduler, timeout=10, set_as_default=False))


def batch(
    catalogue: str | os.PathLike[str],
    out: str | os.PathLike[str],
    scheduler: Any = None,
    cores: int | None = None,
    progressbar: bool = True,
    *,
    worker_timeout: float = DEFAULT_WORKER_TIMEOUT,
    **defaults: Any,
) -> pd.DataFrame:
    """Fit each lens of a catalogue on Dask, as the `fit` command would.

    Parameters
    ----------
    catalogue : path
        A table with the columns name and image, and any options of `fit` with underscores.
        Relative paths in it start from its directory.
    out : path
        The output directory, for results.csv and a directory for each lens. Finished fits of the
        same data and settings are reused.
    scheduler : str, Dask cluster or distributed.Client, optional
        By default a local cluster.
    cores : int, optional
        Of the local cluster; by default all. It excludes `scheduler`.
    progressbar : bool
    worker_timeout : float
        Seconds without any worker, after which a ConnectionError ends the batch.
    **defaults
        Options of `fit`, such as `budget_scale` or `overwrite`, for rows that leave them empty.

    Returns
    -------
    pandas.DataFrame
        This run's row for each lens and model: name, model, status, problems, the evidence, and
        the mean and `_sd` of each of `quantities`. The status is "trusted", "has problems" or
        "failed". A lens that fails has one row, and does not stop the batch.
    """
    if scheduler is not None and cores is not None:
        raise ValueError("cores sizes a local cluster, so it contradicts scheduler: give one")
    worker_timeout = validate_positive_number("worker_timeout", worker_timeout, "s")
    directory = Path(os.path.expanduser(out)).absolute()
    entries = read_catalogue(catalogue, directory, defaults)
    rows_by_name: dict[str, list[Row]] = {entry.name: [] for entry in entries}
    with ExitStack() as stack:
        stack.enter_context(lock_output_directory(directory))
        overwrite = bool(defaults.get("overwrite"))
        table = ResultsTable(directory / "results.csv", list(rows_by_name), overwrite)
        for leftover in directory.glob(f"{_ATTEMPT_PREFIX}*"):
            shutil.rmtree(leftover)
        attempts = TemporaryDirectory(
            prefix=_ATTEMPT_PREFIX, dir=directory, ignore_cleanup_errors=True
        )
        attempt_directory = Path(stack.enter_context(attempts))
        attempt_directory.chmod(directory.stat().st_mode)  # workers may run as another user
        client = _connect(scheduler, cores, len(entries), stack)
        bars = stack.enter_context(create_progress_bars(progressbar))
        bar, next_save_time = bars.add_task("Lenses", total=len(entries)), 0.0
        stack.callback(table.save)
        for note in entries[0].table.notes:
            bars.console.print(note, soft_wrap=True)
        bars.console.print(f"Lenses: {len(entries)}. Workers so far: {len(client.nthreads())}.")
        outcomes = LensQueue(client, attempt_directory, worker_timeout).fit_entries(entries)
        for count, (entry, rows) in enumerate(stack.enter_context(closing(outcomes)), 1):
            rows_by_name[entry.name] = rows
            status = " ".join(sorted({row["status"] for row in rows}))
            if not table.update_lens(entry.name, rows):
                status += ", so its earlier results stay"
            bars.advance(bar)
            bars.console.print(f"{count}/{len(entries)} {entry.name}: {status}")
            if (start := time.monotonic()) > next_save_time:
                table.save()
                next_save_time = start + 20 * (time.monotonic() - start)  # at most 5% of the time
    return build_frame(rows_by_name)
