"""Recover mocks of distinct blobs. Usage: blobs.py [SAMPLER_SEEDS] [MOCK_SEED] [COUNT ...]"""

import sys

import pymc as pm
from blob_mock import blob_mock
from study import study

import pymc_lensing as pl


def measure(mock, count, seed):
    data, truth = blob_mock(count, mock)
    with pm.Model():
        lens = pl.SIE("lens") + pl.Shear("shear")
        pl.LensedImage("image", lens, pl.BlobSource("source"), observed=data)
        idata = pl.sample(random_seed=seed, progressbar=False)
    table, (value, error) = pl.quantities(idata), pl.log_evidence(idata)
    return {
        "count": count,
        "log_evidence": value,
        "error": error,
        "likeliest": int(pl.count_probability(idata).idxmax()),
        "worst_pull": max(abs(table["mean"][key] - truth[key]) / table["sd"][key] for key in truth),
        "problems": pl.problems(idata),
    }


def main(seeds=10, mock=100, *counts):
    cases = [(mock, count, seed) for seed in range(seeds) for count in counts or (1, 3, 5)]
    columns = {
        "log_evidence": ["mean", "std"], "error": "mean", "likeliest": ["min", "max"],
        "worst_pull": "max", "seconds": "median",
    }  # fmt: skip
    print(study("blobs", cases, measure).groupby("count").agg(columns).round(2))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
