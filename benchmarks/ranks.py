"""Simulation-based calibration of the blobby model. Usage: ranks.py [COUNT] [FIRST_SEED]

Each image is drawn from the model's own prior, so the truth's rank among the draws is uniform.
The last chains are about a tenth of their usual length.
"""

import sys

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats
from study import WORK, study

import pymc_lensing as pl
from pymc_lensing.models.copying import get_lens_systems

BLANK = pl.Imaging(np.zeros((16, 16)), 1.0, pl.gaussian_psf(0.4, 0.25), 0.25)
RADII = 0.8, 1.3
KEYS = ["radius", "e1", "e2", "flux", "count"]


def model_of(data):
    """Table 1, but for scales that must not depend on the image, and that keep it worth fitting."""
    with pm.Model() as model:
        shape = pm.Normal("e1", 0, 0.1), pm.Normal("e2", 0, 0.1)
        lens = pl.SIE("lens", pm.Uniform("radius", *RADII), *shape, 0, 0)
        source = pl.BlobSource(
            "source", 3, count=[0.1, 0.3, 0.3, 0.3], mean_width=0.3,
            mean_peak=pm.LogNormal("mean_peak", np.log(10), 0.4), mean_slope=1.5,
            centre_x=0, centre_y=0, spread=pm.LogNormal("spread", np.log(0.25), 0.4),
        )  # fmt: skip
        pl.LensedImage("image", lens, source, data, noise_base=0, noise_tau=0)
    return model


def flux(peak, width, slope):
    return np.nansum(np.pi * peak * width**2 * special.gamma(1 + 2 / slope), axis=-1)


def rank(truth, draws, rng):
    """Uniform on (0, 1) if the truth is one more draw. Thinning makes those nearly independent."""
    draws = draws[:, ::10]
    return ((draws < truth).sum() + rng.random() * ((draws == truth).sum() + 1)) / (draws.size + 1)


def measure(seed):
    model, rng = model_of(BLANK), np.random.default_rng(seed)
    [system] = get_lens_systems(model)
    blobs = [model[f"source::{key}"] for key in ("peak", "width", "slope")]
    tensors = [
        system.draw_image(system.draw_prior_brightnesses()),
        pt.identity(system.source.count),
    ]
    image, count, *rest = pm.draw(
        [*system.draw_counts(tensors), *(model[key] for key in KEYS[:3]), *blobs],
        random_seed=seed,
        mode="FAST_COMPILE",
    )
    truths = [*rest[:3], flux(*(values[: int(count)] for values in rest[3:])), count]
    idata = pl.sample(
        model_of(BLANK.with_image(image)), random_seed=seed, progressbar=False, budget_scale=1 / 55
    )
    draws = [idata["posterior"][key].values for key in KEYS[:3]]
    draws += [
        flux(*(idata["blobs"][v.name].values for v in blobs)),
        idata["posterior"]["source::count"].values,
    ]
    ranks = [rank(truth, drawn, rng) for truth, drawn in zip(truths, draws, strict=True)]
    return dict(zip(KEYS, ranks, strict=True)) | {
        "true_count": count,
        "narrowing": draws[0].std() / (np.ptp(RADII) / 12**0.5),
        "problems": pl.problems(idata),
    }


def main(count=100, first=1100):
    table = study("ranks", [(seed,) for seed in range(first, first + count)], measure)
    for key in KEYS:
        print(f"{key}: Kolmogorov-Smirnov p = {stats.kstest(table[key], 'uniform').pvalue:.2f}")
    print(f"The data halve the radius's width in {(table.narrowing < 0.5).sum()} of {count}")
    ranks = az.from_dict({"prior_sbc": {key: table[key].to_numpy()[None] for key in KEYS}})
    az.plot_ecdf_pit(ranks, col_wrap=5, figure_kwargs={"figsize": (13, 2.6)}).savefig(
        WORK / "ranks.png"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
