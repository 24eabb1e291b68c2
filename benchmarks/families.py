"""Does the true lens family win? Usage: families.py [MOCKS_OF_EACH] [FIRST_SEED]

Fits have 100 draws a chain, and a sixth of the usual limit on effort, which a losing family reaches.
"""

import sys
from functools import partial

import numpy as np
import pandas as pd
from intervals import model_of
from rendered import draw
from study import study

import pymc_lensing as pl

FAMILIES = ("sie", "pl", "nfw")


def measure(seed, family):
    data, truth = draw(family, seed, lens_light=False)
    models = {name: model_of(data, truth, f"{name}+shear") for name in FAMILIES}
    fit = partial(pl.sample, draws=100, progressbar=False, budget_scale=1 / 6)
    fits = {name: fit(model, random_seed=seed) for name, model in models.items()}
    table, (slope, sd, _) = pl.compare(fits), pl.quantities(fits["pl"]).loc["slope"]
    isothermal = abs(truth["slope"] - 2) < 2 * sd
    again = (np.nan, np.nan)
    if seed // 4 % 2:
        again = pl.log_evidence(fit(models[family], random_seed=seed + 1, second_prior=False))
    second = table["second_prior_log_bayes_factor"].idxmax()

    def named(winner):
        return "sie" if winner == "pl" and abs(slope - 2) < 2 * sd else winner

    true = "sie" if family == "pl" and isothermal else family
    return {
        "truth": true,
        "best": named(table.index[0]),
        "best_if_uniform": named(second),
        "decisive": bool(table["decisive"][1:].all()),
        "wrong": bool(table["decisive"][family] and named(table.index[0]) != true),
        "factors": table["log_bayes_factor"].round(1).to_dict(),
        "second_factors": table["second_prior_log_bayes_factor"].round(1).to_dict(),
        "slopes": [truth["slope"], slope, sd],
        "problems": {name: pl.problems(idata) for name, idata in fits.items()},
        "seed_gap": again[0] - table["log_evidence"][family],
        "quoted": (again[1] ** 2 + table["error"][family] ** 2) ** 0.5,
    }


def main(count=20, first=2100):
    cases = [(seed, family) for seed in range(first, first + count) for family in FAMILIES]
    table = study("families", cases, measure)
    for column in ("best", "best_if_uniform"):
        print(pd.crosstab(table["truth"], table[column]))
    print(
        f"{table['decisive'].sum()} beat both rivals decisively; {table['wrong'].sum()} decisive and wrong"
    )
    ratio = ((table["seed_gap"] / table["quoted"]) ** 2).mean() ** 0.5
    print(f"ln Z scatters between seeds by {ratio:.2f} times its quoted error")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
