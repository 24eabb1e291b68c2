"""The steps of one fit. Each has a progress bar, its own random numbers, and perhaps a checkpoint."""

import copy
import re
import zlib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self, cast

import numpy as np

from pymc_lensing.sampling.checkpoint import (
    DamagedCheckpointError,
    read_checkpoint,
    write_checkpoint,
)
from pymc_lensing.sampling.progress import ProgressDisplay
from pymc_lensing.sampling.thread_pool import ThreadPool


class Stages:
    """With a `checkpoint_directory`, a stopped fit resumes, and ends as if it had never stopped.

    A stage's key is its variant, its label and how often that pair has occurred. The key sets its
    random numbers and names its checkpoint, so neither depends on what other variants do.
    """

    def __init__(
        self,
        seed: int,
        pool: ThreadPool,
        progress: ProgressDisplay,
        checkpoint_directory: Path | None,
    ) -> None:
        self.pool, self.progress, self._directory = pool, progress, checkpoint_directory
        self._variant_name = ""
        self._occurrences: Counter[str] = Counter()
        self._visited_paths: set[Path] = set()
        self.seed = self._load_or_compute_stage("seed", lambda: seed)

    def select_variant(self, name: str) -> Self:
        selected = copy.copy(self)
        selected._variant_name = name
        return selected

    def _load_or_compute_stage[T](self, key: str, compute: Callable[[], T]) -> T:
        if self._directory is None:
            return compute()
        self._visited_paths.add(path := self._directory / f"{key}.npz")
        with suppress(DamagedCheckpointError):
            return cast(T, read_checkpoint(path))
        for later_path in set(self._directory.glob("*.npz")) - self._visited_paths:
            later_path.unlink()  # it may not follow from a stage that is redone
        write_checkpoint(path, result := compute())
        return result

    def run_stage[T](self, label: str, compute: Callable[[np.random.Generator], T]) -> T:
        """`compute` must return what a checkpoint can hold, and change nothing else."""
        self.progress.show_stage(label)
        name = re.sub(r"\W+", "-", f"{self._variant_name} {label}".strip().lower())
        self._occurrences[name] += 1
        key = f"{name}-{self._occurrences[name]}"
        rng = np.random.default_rng([self.seed, zlib.crc32(key.encode())])
        return self._load_or_compute_stage(key, lambda: compute(rng))
