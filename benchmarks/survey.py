"""Fit a catalogue on one Dask worker, and watch its memory. Usage: survey.py [LENSES]"""

import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import pymc_lensing as pl
from pymc_lensing.pipeline.batch import _connect


def write_catalogue(directory, seeds):
    rows = ["name,image,noise,pixel_scale,psf_fwhm,annulus,lens,lens_light"]
    for seed in seeds:
        rng = np.random.default_rng(seed)
        lens = pl.SIE("lens", rng.uniform(0.9, 1.2), *rng.normal(0, 0.08, 2), 0, 0)
        source = pl.Sersic("source", 1, 0.2, 1, 0.1, 0, *rng.normal(0, 0.1, 2))
        shape = rng.integers(24, 30, 2)
        data = pl.simulate(
            lens, source, shape=shape, pixel_scale=0.16, noise=0.15, psf_fwhm=0.3, random_seed=rng
        )
        np.save(directory / f"{seed}.npy", data.image)
        rows.append(f"lens{seed},{seed}.npy,0.15,0.16,0.3,0.4 1.9,sie,none")
    (directory / "lenses.csv").write_text("\n".join(rows))
    return directory / "lenses.csv"


def sample_briefly():
    """What a fit leaves behind in memory does not depend on how long it samples."""
    pl.sample = partial(pl.sample, draws=100, second_prior=False)


def main(lenses=50):
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        client = _connect(None, 1, lenses, stack)
        client.run(sample_briefly)
        for first in range(0, lenses, 5):
            catalogue, start = (
                write_catalogue(Path(directory), range(first, first + 5)),
                time.perf_counter(),
            )
            table = pl.batch(
                catalogue, Path(directory) / "out", client, progressbar=False, budget_scale=1 / 30
            )
            [memory] = client.run(lambda: psutil.Process().memory_info().rss / 2**30).values()
            each = (time.perf_counter() - start) / 5
            print(
                f"{first + 5} lenses: {memory:.3f} GB, {each:.1f} s each",
                *set(table["status"]),
                flush=True,
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
