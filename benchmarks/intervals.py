"""Do the intervals hold the truth? Usage: intervals.py [COUNT] [FIRST_SEED] [WEIGHTING]"""

import sys

import numpy as np
import pymc as pm
from rendered import draw
from scipy import stats
from study import study

import pymc_lensing as pl
from pymc_lensing.models.mass.families import declare_named_lens
from pymc_lensing.results import stored

KEYS = ("einstein_radius", "slope", "e1", "e2", "gamma1", "gamma2")


def model_of(data, truth, lens, weighting="brightness"):
    """As the command line makes it, but with lens light only where there is a galaxy."""
    light = pl.MultiGaussian("light") if truth["lens_light"] else None
    with pm.Model() as model:
        source, observed = (
            pl.PixelSource("source", weighting=weighting),
            pl.auto_mask(data, bool(light)),
        )
        pl.LensedImage("image", declare_named_lens(lens), source, observed, light)
    return model


def measure(seed, weighting):
    data, truth = draw("pl", seed)
    model = model_of(data, truth, "pl+shear", weighting)
    idata = pl.sample(model, random_seed=seed, progressbar=False, second_prior=False)
    lens, table = stored.get_system(idata), pl.quantities(idata)
    return {
        **{key: float((lens[key] < truth[key]).mean()) for key in KEYS},
        **{f"{key}_pull": (table["mean"][key] - truth[key]) / table["sd"][key] for key in KEYS},
        "radius_ratio": table["mean"]["einstein_radius"] / truth["einstein_radius"],
        "magnification_ratio": table["mean"]["magnification"] / truth["magnification"],
        "magnification_pull": (table["mean"]["magnification"] - truth["magnification"])
        / table["sd"]["magnification"],
        "true_slope": truth["slope"],
        "slope_sd": table["sd"]["slope"],
        "lens_light": truth["lens_light"],
        "problems": pl.problems(idata),
    }


def main(count=100, first=1325, weighting="brightness"):
    seeds = range(int(first), int(first) + int(count))
    table = study("intervals", [(seed, weighting) for seed in seeds], measure)
    for key in [*KEYS, "all"]:
        ranks = table[list(KEYS) if key == "all" else [key]].to_numpy().ravel()
        held = [
            stats.binomtest(int((abs(ranks - 0.5) < p / 2).sum()), len(ranks)) for p in (0.68, 0.95)
        ]
        cells = ("{:.0%} ({:.0%} to {:.0%})".format(h.statistic, *h.proportion_ci()) for h in held)
        print("", key, *cells, "", sep=" | ")
    ratios = np.log(table["magnification_ratio"])
    print(
        f"magnification: median {np.expm1(ratios.median()):+.1%}, mean {np.expm1(ratios.mean()):+.1%}"
    )
    pulls = table[[f"{key}_pull" for key in KEYS]].abs().max(axis=1)
    missed, flagged = (
        (pulls > 6) | (abs(table["radius_ratio"] - 1) > 0.1),
        table["problems"].map(bool),
    )
    print(f"missed {list(table.index[missed])}, of which {sum(missed & flagged)} list a problem")
    print(
        f"{sum(flagged & ~missed)} others list a problem; median {table['seconds'].median():.0f} s"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
