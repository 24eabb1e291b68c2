"""Time and memory against the number of fitted pixels, the PSF's width and a group's members."""

import resource
import subprocess
import sys
import timeit

import numpy as np
import pymc as pm

import pymc_lensing as pl
from pymc_lensing.sampling.density import Density
from pymc_lensing.sampling.parameter_vector import ParameterVector
from pymc_lensing.sampling.thread_pool import create_thread_pool


def measure(pixels, width, members):
    """A ring that fills the same sky on ever finer pixels, behind a PSF with Moffat wings."""
    side = int((pixels / 0.73) ** 0.5)
    offsets = np.hypot(*np.mgrid[:width, :width] - width // 2)
    source = pl.Sersic("source", 1, 0.2, 1, 0.1, 0, 0.08, 0.05)
    data = pl.simulate(
        pl.SIE("lens", 1.2, 0.07, 0.1, 0, 0), source, shape=(side, side), pixel_scale=4 / side,
        noise=0.1 * (pixels / 1e4) ** 0.5, psf=(1 + offsets**2 / 4) ** -2.5, oversample=2, random_seed=0,
    ).annulus(0.5, 2)  # fmt: skip
    spots = np.vstack([[0, 0], np.random.default_rng(0).uniform(-4, 4, (members - 1, 2))])
    with pm.Model() as model, create_thread_pool(1) as pool:
        lens = pl.Group("lens", spots) if members > 1 else pl.SIE("lens")
        light = pl.Sersic("source") if members > 1 else pl.PixelSource("source", nodes=430)
        pl.LensedImage("image", lens, light, data)
        if members == 1:
            pl.adapt(cores=1)
        density = Density(vector := ParameterVector(model), model.logp(), pool)
        point = vector.prior_median[None].copy()
        if members == 1:
            point[0, :5] = np.log(1.2), 0.07, 0.1, 0, 0
        times = [
            1e3 * min(timeit.repeat(lambda f=f: f(point), number=1, repeat=6))
            for f in (density.compute_logp, density.compute_logp_and_gradient)
        ]
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"| {data.mask.sum():,} | {width} | {members} | {times[0]:.3g} | {times[1]:.3g} | {memory:.2f} |"
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(*map(int, sys.argv[1:]))
    else:  # each in a process of its own, so that the peak memory is its own
        print(
            "| Pixels | PSF | Members | Value (ms) | With gradient (ms) | Peak memory (GB) |",
            flush=True,
        )
        for case in [
            "10000 11 1",
            "100000 11 1",
            "10000 61 1",
            "100000 61 1",
            "10000 11 10",
            "10000 11 100",
        ]:
            subprocess.run([sys.executable, __file__, *case.split()], check=True)
