import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from conftest import TRUTH, build_lens_model, clumps, simulate_ring
from scipy import stats

import pymc_lensing as pl
from pymc_lensing.models.copying import get_lens_systems
from pymc_lensing.models.distributions import TruncatedNormal, declare_log_uniform
from pymc_lensing.tensors import evaluate_fixed


def log_likelihood(model, **values):
    point = model.initial_point() | {key: np.array(value) for key, value in values.items()}
    return model.compile_logp(model.observed_RVs, mode="FAST_COMPILE")(point)


def test_default_priors_are_named_and_shared_between_families():
    data = simulate_ring()
    sie, nfw = (build_lens_model(data, family) for family in (pl.SIE, pl.NFW))
    names = [f"lens::{key}" for key in TRUTH] + ["source::weight", "image::noise_scale"]
    assert [rv.name for rv in sie.free_RVs] == names
    for name in names:
        assert pm.logp(sie[name], 1.1).eval(mode="FAST_COMPILE") == pm.logp(nfw[name], 1.1).eval(
            mode="FAST_COMPILE"
        )
    radius, scale = pm.draw(
        [nfw["lens::einstein_radius"], nfw["lens::scale_radius"]],
        500,
        random_seed=0,
        mode="FAST_COMPILE",
    )
    assert stats.kstest(scale / radius, stats.loguniform(2, 30).cdf).pvalue > 0.01


def test_log_uniform_is_normalised_on_its_transformed_scale():
    with pm.Model() as model:
        declare_log_uniform("x", 0.01, 50, unit=3.0)
    logp = model.compile_logp(mode="FAST_COMPILE")
    for u in (-3.0, 0.4):
        assert logp({"x_loginterval__": np.array(u)}) == pytest.approx(stats.logistic.logpdf(u))


@pytest.mark.parametrize("source", [lambda: pl.PixelSource("s", nodes=36), lambda: pl.Sersic("s")])
@pytest.mark.parametrize(
    ("key", "value"),
    [("slope", 3.5), ("slope", 0.5), ("einstein_radius", -1.0), ("e1", 1.5), ("x", np.inf)],
)
def test_a_prior_outside_the_physical_range_has_no_probability(key, value, source):
    with pm.Model() as model:
        lens = pl.PowerLaw("lens", **TRUTH | {"slope": 2.0, key: pm.Normal("stray")})
        pl.LensedImage("image", lens, source(), observed=simulate_ring())
    assert log_likelihood(model, stray=value) == -np.inf


def test_a_larger_cutout_or_junk_under_the_mask_changes_nothing():
    data = simulate_ring()
    padded = np.pad(np.where(data.mask, data.image, 1e30), 7, constant_values=np.nan)
    larger = pl.Imaging(padded, 8e-5, data.psf, 0.12).annulus(0.6, 1.95)
    ours, theirs = (log_likelihood(build_lens_model(d, **TRUTH)) for d in (data, larger))
    assert ours == pytest.approx(theirs, abs=1e-6)


def test_a_profile_in_plain_pytensor_joins_the_sum():
    class PointMass(pl.Mass):
        def deflection(self, x, y):
            return 0.25 * x / (x**2 + y**2), 0.25 * y / (x**2 + y**2)

    lens = PointMass("point") + pl.SIE("lens", 1.0, 0, 0, 0, 0)
    np.testing.assert_allclose(
        evaluate_fixed(lens.trace_rays(pt.as_tensor([[2.0], [0.0]]))), [[0.875], [0]]
    )


def test_prior_images_follow_the_likelihood():
    """Their mean log probability is minus the entropy, which a draw at zero gives."""
    data = pl.simulate(
        pl.SIE("l", **TRUTH), clumps, shape=(12, 12), pixel_scale=0.3, noise=1e-4, psf_fwhm=0.5
    )
    with pm.Model():
        source = pl.PixelSource("source", nodes=25, weight=0.5)
        image = pl.LensedImage("image", pl.SIE("lens", **TRUTH), source, data, noise_scale=2.0)
    value = image.type()
    logp = pm.logp(image, value)
    draws = pm.draw(image, 60, random_seed=0, mode="FAST_COMPILE")
    zero, *rest = (logp.eval({value: draw}, mode="FAST_COMPILE") for draw in [0 * draws[0], *draws])
    assert stats.kstest(2 * (zero - np.array(rest)), stats.chi2(144).cdf).pvalue > 0.01


@pytest.mark.slow
def test_stock_samplers_run_and_agree(fitted):
    model, ours = fitted
    posterior, name = ours["posterior"], "lens::einstein_radius"
    start = {rv.name: float(posterior[rv.name].mean()) for rv in model.free_RVs}
    best = pm.find_MAP(
        model=model, initvals=start, progressbar=False, return_inferencedata=True, jitter=False
    )
    nuts = pm.sample(
        80, tune=150, chains=1, model=model, initvals=start, nuts_sampler="pymc", init="adapt_diag",
        random_seed=0, progressbar=False, compute_convergence_checks=False,
    )  # fmt: skip
    for result in (best, nuts):
        assert abs(result["posterior"][name].mean() - start[name]) < 2 * posterior[name].std()
    assert pl.problems(pl.reconstruct(nuts, model)) == []


def test_stock_predictive_sampling_keeps_the_fitted_lens(fitted):
    model, idata = fitted
    few = idata.isel(chain=[0], draw=[0, 1])
    drawn = pm.sample_posterior_predictive(
        few, model, var_names=["image", "lens::einstein_radius"], progressbar=False
    )["posterior_predictive"]
    assert drawn["image"].shape == (1, 2, 34, 38)
    np.testing.assert_allclose(
        drawn["lens::einstein_radius"], few["posterior"]["lens::einstein_radius"]
    )


def test_adapt_acts_once_and_gives_every_family_the_same_mesh(fitted):
    model, other = fitted[0], build_lens_model(simulate_ring(), pl.PowerLaw)
    before = model.compile_logp(mode="FAST_COMPILE")(model.initial_point())
    for each in (model, other):
        pl.adapt(each)
    assert model.compile_logp(mode="FAST_COMPILE")(model.initial_point()) == before
    ours, theirs = (get_lens_systems(each)[0].get_grids()[0] for each in (model, other))
    np.testing.assert_array_equal(ours.mesh.points, theirs.mesh.points)
    np.testing.assert_array_equal(ours.frame_weights, theirs.frame_weights)
    # Each family refits the brightness prior behind its own lens.
    peak = ours.brightness_prior.max()
    np.testing.assert_allclose(ours.brightness_prior, theirs.brightness_prior, atol=0.02 * peak)


def test_a_rebuilt_model_reconstructs_on_the_fitted_mesh(fitted):
    expected = fitted[1]["lensing/image0/band0"]
    for idata in (fitted[1], xr.DataTree.from_dict({"posterior": fitted[1]["posterior"].dataset})):
        actual = pl.reconstruct(idata, build_lens_model(simulate_ring()))["lensing/image0/band0"]
        np.testing.assert_array_equal(actual["mesh_points"], expected["mesh_points"])
        assert abs(actual["model"] - expected["model"]).max() < 4e-5


@pytest.mark.parametrize(
    "options", [{"mesh": "hex"}, {"nodes": 10**6}, {"order": 3}, {"weighting": 1}]
)
def test_bad_source_options_are_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        pl.PixelSource("source", **options)


@pytest.mark.filterwarnings("error")
def test_the_default_slope_is_drawn_without_a_warning():
    with pm.Model():
        slopes = pm.draw(pl.PowerLaw("lens").slope, 2000, random_seed=0)
    assert stats.kstest(slopes, stats.truncnorm(-1 / 0.3, 1 / 0.3, 2, 0.3).cdf).pvalue > 1e-3


@pytest.mark.parametrize("mode", ["FAST_COMPILE", "NUMBA"])
def test_truncated_draws_follow_scipy(mode):
    prior = TruncatedNormal.dist([2.0, 1.1], 0.8, lower=1, upper=3, shape=(3000, 2))
    for mean, draws in zip((2.0, 1.1), pm.draw(prior, random_seed=0, mode=mode).T, strict=True):
        exact = stats.truncnorm((1 - mean) / 0.8, (3 - mean) / 0.8, mean, 0.8)
        assert stats.kstest(draws, exact.cdf).pvalue > 0.001
