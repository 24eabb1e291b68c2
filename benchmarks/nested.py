"""Check nested sampling on a phase transition, and against SMC. Usage: nested.py [SEEDS] [CASE ...]"""

import sys
import time

import numpy as np
import pymc as pm

import pymc_lensing as pl


def phase():
    """Brewer, Partay and Csanyi's problem. ln Z is ln 101 = 4.615."""
    x = pm.Uniform("x", -0.5, 0.5, shape=20)
    broad, narrow = (pm.logp(pm.Normal.dist(*p), x).sum() for p in ((0, 0.1), (0.031, 0.01)))
    pm.Potential("likelihood", pm.math.logaddexp(broad, np.log(100) + narrow))


def _image(size, noise):
    lens = pl.SIE("lens", 1.1, 0.08, -0.05, 0, 0)
    source = pl.Sersic("a", 1, 0.2, 0.8, 0.1, 0, 0.25, 0.1) + pl.Sersic(
        "b", 1, 0.15, 0.8, 0, 0, -0.2, -0.2
    )
    return pl.simulate(
        lens, source, shape=(size, size), pixel_scale=4 / size, noise=noise, psf_fwhm=6 / size,
        random_seed=1,
    )  # fmt: skip


def pixels():
    pl.LensedImage("image", pl.SIE("lens"), pl.PixelSource("source", nodes=50), _image(18, 0.15))


def blobs():
    pl.LensedImage("image", pl.SIE("lens", x=0, y=0), pl.BlobSource("source", 4), _image(16, 0.2))


def main(seeds=3, *cases):
    for case in cases or ("phase", "pixels", "blobs"):
        with pm.Model() as model:
            globals()[case]()
        for method in ("dns",) if case == "phase" else ("dns", "smc"):
            for seed in range(int(seeds)):
                start = time.perf_counter()
                idata = pl.sample(model, method, random_seed=seed, progressbar=False)
                print(
                    "{}, {}, seed {}: ln Z {:.2f} +- {:.2f},".format(
                        case, method, seed, *pl.log_evidence(idata)
                    ),
                    *(pl.count_probability(idata).round(2) if case == "blobs" else []),
                    f"{time.perf_counter() - start:.0f} s",
                    *pl.problems(idata),
                    flush=True,
                )
    return idata


if __name__ == "__main__":
    main(*sys.argv[1:])
