"""Fit simulated groups like CSWA 31 with no starting guess. Usage: groups.py [SEED ...]

The last chains get a fifth of their usual effort, which mostly costs precision in ln Z.
"""

import sys
import time

import pymc_lensing as pl
from pymc_lensing.results import checks, stored


def main(*seeds):
    for seed in seeds or range(101, 106):
        mock, start = pl.simulate_cswa31(seed), time.perf_counter()
        model = pl.cswa31_model(mock.bands, mock.members)
        idata = pl.sample(model, random_seed=seed, progressbar=False, budget_scale=1 / 5)
        radii, bands = pl.members(idata), stored.get_bands(idata)
        pulls = (radii["einstein_radius"] - mock.einstein_radii) / radii["einstein_radius_sd"]
        gains = [(b["magnification"], mock.magnification[b.attrs["name"]]) for b in bands]
        print(
            f"seed {seed}: reduced chi2 {checks.compute_reduced_chi2(bands):.3f}, "
            f"p(count) {pl.count_probability(idata).round(2)[lambda p: p > 0].to_dict()}, "
            f"primary {radii['einstein_radius'][0]:.2f} ({pulls[0]:+.1f} sigma), "
            f"worst member {pulls.abs().max():.1f} sigma, magnification",
            *(f"{m.mean():.1f} ({(m.mean() - truth) / m.std():+.1f} sigma)," for m, truth in gains),
            "ln Z {:.1f} +- {:.1f},".format(*pl.log_evidence(idata)),
            f"{time.perf_counter() - start:.0f} s",
            *pl.problems(idata),
            flush=True,
        )
    return idata


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
