import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_lensing as pl

DATA = np.random.default_rng(0).normal(0.7, 0.5, 12)


def nested(model, **options):
    return pl.sample(model, "dns", random_seed=0, progressbar=False, **options)


def normal_model(sigma, width=3.0):
    with pm.Model() as model:
        pm.Normal(
            "y", pm.Normal("mean", 0, width), sigma() if callable(sigma) else sigma, observed=DATA
        )
    return model


def exact(sigma):
    return stats.multivariate_normal.logpdf(DATA, cov=9 + sigma**2 * np.eye(len(DATA)))


def agrees(idata, expected):
    value, error = pl.log_evidence(idata)
    return abs(value - expected) < 4 * error < 0.6


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    file = tmp_path_factory.mktemp("nested") / "run.nc"
    nested(normal_model(0.5)).to_netcdf(file)
    return az.from_netcdf(file)


def test_a_normal_mean_against_the_closed_form(run):
    variance = 1 / (1 / 9 + len(DATA) / 0.25)
    mean, draws = variance * DATA.sum() / 0.25, run["posterior"]["mean"]
    assert agrees(run, exact(0.5))
    np.testing.assert_allclose([draws.mean(), draws.std()], [mean, variance**0.5], atol=0.01)
    information = (np.log(9 / variance) + (variance + mean**2) / 9 - 1) / 2
    assert float(run["sample_stats"]["information"]) == pytest.approx(information, abs=0.15)
    assert pl.problems(run) == []
    pl.plot_nested(run).canvas.draw()
    plt.close("all")


def test_a_phase_transition():
    with pm.Model() as model:
        x = pm.Uniform("x", -0.5, 0.5, shape=6)
        broad, narrow = (pm.logp(pm.Normal.dist(*p), x).sum() for p in ((0, 0.1), (0.031, 0.01)))
        pm.Potential("likelihood", pm.math.logaddexp(broad, np.log(100) + narrow))
    assert agrees(nested(model), np.log(101))


def test_plateaus_and_forbidden_regions():
    with pm.Model() as model:
        x = pm.Uniform("x", 0, 1)
        pm.Potential("steps", pm.math.switch(x < 0.9, -np.inf, pm.math.switch(x < 0.99, 0.0, 3.0)))
    assert agrees(nested(model), np.log(0.09 + 0.01 * np.e**3))


def test_reweighting_to_a_temperature_and_to_other_noise(run):
    hot = pl.reweight(run, normal_model(0.5), temperature=4, random_seed=0)
    # A normal to the power 1 / 4 is one of twice the width, times a constant.
    constant = len(DATA) * (np.log(2 * np.pi) / 2 - np.log(2 * np.pi * 0.25) / 8)
    assert agrees(hot, exact(1.0) + constant)
    assert float(hot["sample_stats"]["effective_sample_size"]) > 500
    assert agrees(pl.reweight(run, normal_model(0.9), random_seed=0), exact(0.9))
    free = pl.reweight(run, normal_model(lambda: pm.Uniform("sigma", 0.3, 1)), random_seed=0)
    assert agrees(free, np.log(np.mean(np.exp([exact(s) for s in np.linspace(0.3, 1, 200)]))))
    with pytest.raises(ValueError, match="different temperatures"):
        pl.compare({"cold": run, "hot": hot})


def test_reweighting_refuses_what_it_cannot_do(run):
    with pytest.raises(ValueError, match="below the minimum of 50"):
        pl.reweight(run, normal_model(0.5), temperature=1e-14)
    with pytest.raises(ValueError, match="prior of mean has changed"):
        pl.reweight(run, normal_model(0.5, width=1.0))


@pytest.mark.slow
def test_nested_sampling_and_smc_agree_on_a_pixelised_lens():
    source = pl.Sersic("source", 1, 0.25, 0.8, 0.1, 0, 0.2, 0.1)
    data = pl.simulate(
        pl.SIE("lens", 1.1, 0.08, 0, 0, 0), source, shape=(12, 12), pixel_scale=0.3, noise=0.3,
        psf=[[1]], random_seed=1,
    )  # fmt: skip
    with pm.Model() as model:
        lens = pl.SIE("lens", e2=0, x=0, y=0)
        pl.LensedImage("image", lens, pl.PixelSource("source", nodes=25), data, noise_scale=1)
    fits = {"dns": nested(model), "smc": pl.sample(model, random_seed=0, progressbar=False)}
    assert agrees(fits["dns"], pl.log_evidence(fits["smc"])[0])
    assert pl.compare(fits)["second_prior_log_bayes_factor"].abs().max() < 0.3
    radii = [pl.quantities(idata).loc["einstein_radius"] for idata in fits.values()]
    assert abs(radii[0]["mean"] - radii[1]["mean"]) < 0.3 * radii[1]["sd"]
