"""One fit of each kind, to compare two versions of the code. Usage: reference_fits.py LABEL [OTHER]

It records ln Z, the posterior and the processor time under LABEL, and compares them with OTHER's.
"""

import sys
import time

import numpy as np
import pymc as pm
from study import study

import pymc_lensing as pl

SEEDS = (1, 2, 3)  # the first compiles, and so is not timed
TRUTH = pl.SIE("lens", 1.3, 0.08, -0.06, 0.02, -0.03)
SOURCE = pl.Sersic("source", 1.0, 0.18, 1.0, 0.1, 0.0, 0.1, 0.05)
MEMBERS = {"x": [0.02, 1.9, -0.9], "y": [-0.03, -0.7, 1.7]}


def simulate(seed, lens=TRUTH, side=48, pixel_scale=0.1, noise=0.08):
    options = {"pixel_scale": pixel_scale, "noise": noise, "psf_fwhm": 2 * pixel_scale}
    return pl.simulate(lens, SOURCE, shape=(side, side), random_seed=seed, **options).annulus(
        0.5, 2.2
    )


def declare_model(kind, seed):
    data, lens, source = simulate(seed), None, pl.PixelSource("source")
    if kind == "sersic":
        source = pl.Sersic("source")
    elif kind == "blobs":
        data, source = (
            simulate(seed, side=16, pixel_scale=0.28, noise=0.2),
            pl.BlobSource("source", 2),
        )
    elif kind == "group":
        others = [pl.SIE("member", 0.15, 0, 0, MEMBERS["x"][i], MEMBERS["y"][i]) for i in (1, 2)]
        data, lens = simulate(seed, TRUTH + others[0] + others[1]), pl.Group("lens", MEMBERS)
    elif kind == "two_bands":
        data = {"g": data, "i": simulate(seed + 100, side=32, pixel_scale=0.15)}
    elif kind == "nested":
        data, source = (
            simulate(seed, side=14, pixel_scale=0.32, noise=0.2),
            pl.PixelSource("source", nodes=25),
        )
    pl.LensedImage("image", lens or pl.SIE("lens"), source, data)


def measure_fit(kind, seed):
    start = time.process_time()
    with pm.Model():
        declare_model(kind, seed)
        method = "dns" if kind == "nested" else "smc"
        idata = pl.sample(method=method, cores=1, random_seed=seed, progressbar=False)
    row = {
        "processor_seconds": time.process_time() - start,
        "problem_count": len(pl.problems(idata)),
    }
    row["log_evidence"], row["log_evidence_sd"] = pl.log_evidence(idata)
    for key in ("einstein_radius", "e1", "e2", "magnification"):
        row[key], row[f"{key}_sd"], _ = pl.quantities(idata).loc[key]
    return row


def main(label, other=None):
    kinds = "pixelised", "sersic", "blobs", "group", "two_bands", "nested"
    cases = [(kind, seed) for kind in kinds for seed in SEEDS]
    table = study(f"reference_fits_{label}", cases, measure_fit)
    if other is None:
        return
    baseline = study(f"reference_fits_{other}", cases, measure_fit)
    comparison = table[["processor_seconds"]] / baseline[["processor_seconds"]]
    for key in ("log_evidence", "einstein_radius", "e1", "e2", "magnification"):
        error = np.hypot(table[f"{key}_sd"], baseline[f"{key}_sd"])
        comparison[f"{key}_pull"] = (table[key] - baseline[key]) / error
    comparison["log_evidence_change"] = table["log_evidence"] - baseline["log_evidence"]
    print(comparison.round(2).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
