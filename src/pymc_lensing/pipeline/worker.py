"""What a Dask worker runs for one lens."""

import gc
import threading
from argparse import Namespace
from pathlib import Path

from pymc_lensing.pipeline.locking import lock_output_directory
from pymc_lensing.pipeline.results_table import Row, convert_summary_to_rows

_MAX_DEATH_COUNT = 2  # of workers that were fitting one lens, with no new checkpoint between
_PROCESS_LOCK = threading.Lock()  # neither PyTensor's compiler nor Matplotlib is thread-safe


def _record_attempt(attempt_file: Path, output_directory: Path) -> bool:
    """Record that a fit starts, or return False if it has killed its worker too often.

    Dask blames a worker's death on every task that it held, started or not, so we keep our own count.
    """
    if not attempt_file.parent.is_dir():
        raise FileNotFoundError(f"it cannot see {output_directory.parent}")
    # Saving a result deletes its checkpoints, so their count alone repeats for each model.
    patterns = "*.nc", ".stages/**/*.npz"
    progress = "+".join(str(len(list(output_directory.glob(pattern)))) for pattern in patterns)
    attempts = attempt_file.read_text().split() if attempt_file.exists() else []
    if attempts.count(progress) >= _MAX_DEATH_COUNT:
        return False
    attempt_file.write_text(" ".join([*attempts, progress]))
    return True


def fit_lens(options: Namespace, attempt_file: Path) -> list[Row] | str:
    """Return the lens's rows, or the cause of its failure. An exception is the cluster's failure."""
    from dask import config
    from distributed import get_worker

    with _PROCESS_LOCK:
        if not _record_attempt(attempt_file, options.out):
            return "its worker died at each attempt to fit it, as happens when memory runs out"
        from pymc_lensing.pipeline import job

        options.cores = options.cores or get_worker().state.nthreads
        try:
            # Under Dask's scheduler, xarray would ask the cluster for a lock to write a file.
            with config.set(scheduler="synchronous"), lock_output_directory(options.out):
                return convert_summary_to_rows(job.run(job.fit(options)))
        except (ValueError, OSError) as error:
            return str(error)
        except Exception as error:  # noqa: BLE001 - whatever went wrong, it costs this lens alone
            return f"{type(error).__name__}: {error}"
        finally:
            attempt_file.unlink(missing_ok=True)
            gc.collect()
