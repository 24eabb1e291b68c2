from dataclasses import replace

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from conftest import TRUTH, build_lens_model
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

import pymc_lensing as pl
from pymc_lensing.data.footprint import Footprint
from pymc_lensing.inference.blobs.chains import Chains
from pymc_lensing.inference.blobs.evidence import BlobSampler, estimate_window_correction
from pymc_lensing.inference.blobs.window import WindowedPosterior
from pymc_lensing.inference.joint_density import BlobLayout, JointDensity
from pymc_lensing.inference.metropolis.compiled_model import CompiledMetropolis
from pymc_lensing.models.copying import get_lens_systems
from pymc_lensing.sampling.thread_pool import create_thread_pool

ROUND = {"e1": 0, "e2": 0, "x": 0, "y": 0}
QUIET = {"noise_base": 0, "noise_tau": 0}
PIXEL, NOISE = 0.3, 0.02


def sample(model, **options):
    return pl.sample(model, random_seed=0, progressbar=False, **options)


def small_image(intensity, size=12):
    source = pl.Sersic("blob", intensity, 0.3, 0.8, 0.15, 0, 0.2, 0.1)
    return pl.simulate(
        pl.SIE("lens", 1.0, **ROUND), source, shape=(size, size), pixel_scale=PIXEL,
        noise=NOISE, psf=[[1]], random_seed=1,
    )  # fmt: skip


def small_model(data, max_blobs, radius=None, **noise):
    with pm.Model() as model:
        lens = pl.SIE("lens", radius or pm.Uniform("radius", 0.7, 1.3), **ROUND)
        pl.LensedImage("image", lens, pl.BlobSource("source", max_blobs), data, **noise)
    return model


def table_1(data, draws, blobs, rng):
    """Brewer's prior, written again in NumPy."""

    def jeffreys(low, high):
        return stats.loguniform(low, high).rvs((draws, 1), rng)

    size, width = (draws, blobs), 2 * data.radius
    spread, centre = jeffreys(1e-3, 1) * width, rng.uniform(-0.5, 0.5, (2, draws, 1)) * width
    mean, sd = np.log(jeffreys(0.1, 10)), jeffreys(0.01, 2)
    bounds = (np.log(0.1) - mean) / sd, (np.log(10) - mean) / sd
    return {
        "peak": rng.lognormal(
            np.log(jeffreys(1e-3, 1e3) * data.brightness), jeffreys(0.03, 2), size
        ),
        "width": rng.exponential(jeffreys(1e-3, 1) * width, size),
        "x": rng.normal(centre[0], spread, size),
        "y": rng.normal(centre[1], spread, size),
        "axis_ratio": rng.uniform(0.1, 1, size),
        "angle": rng.uniform(0, 180, size),
        "slope": np.exp(stats.truncnorm(*bounds, mean, sd).rvs(size, rng)),
    }


def images(data, blobs, radius):
    """(draw, blob, pixel) for a round lens and no PSF, in NumPy."""
    z = [1, 1j] @ Footprint(data, 2).rays
    b = {key: value[..., None] for key, value in blobs.items()}
    offset = z * (1 - np.reshape(radius, (-1, 1, 1)) / abs(z)) - b["x"] - 1j * b["y"]
    offset *= np.exp(-1j * np.radians(b["angle"]))
    r2 = b["axis_ratio"] * offset.real**2 + offset.imag**2 / b["axis_ratio"]
    core, excess = PIXEL / 4, np.clip(b["slope"] - 2, 0, None)
    slope = b["slope"] - excess + excess / np.hypot(1, excess * core / b["width"])
    light = b["peak"] * np.exp(-(((r2**2 + core**4) ** 0.25 / b["width"]) ** slope))
    return light.reshape(*light.shape[:2], -1, 4).mean(axis=-1)


def log_likelihoods(data, each, base=0.0, tau=0.0):
    """For each count from 0."""
    totals = np.cumsum(np.insert(each, 0, 0, axis=1), axis=1)
    variance = NOISE**2 + base**2 + tau**2 * totals
    return -0.5 * (
        (data.image.ravel() - totals) ** 2 / variance + np.log(2 * np.pi * variance)
    ).sum(-1)


def test_the_likelihood_is_the_sum_over_counts():
    data = small_image(0.02)
    model = small_model(data, 2)
    vector, keys = JointDensity(model).vector, list(table_1(data, 1, 1, np.random.default_rng(0)))
    named = [model[f"source::{key}"] for key in keys] + [
        model["radius"],
        model["image::noise_base"],
        model["image::noise_tau"],
    ]
    evaluate, logp = vector.build_evaluator(named), model.compile_logp(model.observed_RVs)
    both = model.logp_dlogp_function(ravel_inputs=True)
    both.set_extra_values({})
    for whole in 0.3 * (vector.prior_draws[:3] + 2 * vector.prior_median):
        (*values, radius, base, tau), point = evaluate(whole), whole[:-1]
        each = images(
            data, {key: value[None] for key, value in zip(keys, values, strict=True)}, radius
        )
        expected = special.logsumexp(log_likelihoods(data, each, base, tau)) - np.log(3)
        assert logp(
            dict(zip([v.name for v in vector.values], vector.split(whole), strict=False))
        ) == pytest.approx(expected)
        numeric = [
            (both(point + h)[0] - both(point - h)[0]) / 2e-6 for h in 1e-6 * np.eye(len(point))
        ]
        np.testing.assert_allclose(both(point)[1], numeric, rtol=1e-4, atol=1e-4)


def test_prior_draws_follow_table_1():
    data = small_image(0.02)
    model, expected = small_model(data, 2), table_1(data, 5000, 2, np.random.default_rng(0))
    drawn = pm.draw(
        [model[f"source::{key}"] for key in expected], 1500, random_seed=0, mode="FAST_COMPILE"
    )
    for ours, theirs in zip(drawn, expected.values(), strict=True):
        assert stats.ks_2samp(ours[:, 0], theirs[:, 0]).pvalue > 1e-3
        assert stats.ks_2samp(ours[:, 0] / ours[:, 1], theirs[:, 0] / theirs[:, 1]).pvalue > 1e-3


@pytest.mark.parametrize("invariant", [True, False])
def test_without_the_likelihood_the_moves_keep_the_prior(invariant, monkeypatch):
    if not invariant:  # births no longer follow the density that their acceptance assumes
        build_quantiles = BlobLayout.build_prior_quantiles
        monkeypatch.setattr(
            BlobLayout,
            "build_prior_quantiles",
            lambda self, vector, u: build_quantiles(self, vector, u**1.3),
        )
    model = small_model(small_image(0.02), 3, **QUIET)
    rng, joint = np.random.default_rng(0), JointDensity(model)
    vector = joint.vector
    [layout], before = joint.blob_layouts, vector.draw_prior(1500, seed=1)
    before[:, layout.count_index] = rng.integers(4, size=len(before))
    with create_thread_pool(1) as pool:
        metropolis = CompiledMetropolis(joint, pool)
        after = metropolis.run_tempered(
            np.pad(before, [(0, 0), (0, 1)]), 100, 0.0, 0 * metropolis.list_counts(), [rng] * 1500
        )[0]
    counts, after, before = after[:, -2].astype(int), after[:, :-2], before[:, :-1]
    others, (first, second) = vector.draw_prior(1500, seed=2)[:, :-1], layout.indices[:2]
    p_values = [stats.chisquare(np.bincount(counts)).pvalue, *stats.ks_2samp(after, others).pvalue]
    p_values += list(stats.ks_2samp(*(p[:, first] - p[:, second] for p in (after, others))).pvalue)
    assert np.median((after != before).mean(axis=0)) > 0.9
    assert (min(p_values) > 1e-4) == invariant


def test_chains_that_miss_the_window_cannot_inflate_the_evidence():
    joint = JointDensity(small_model(small_image(0.02), 3))
    vector = joint.vector
    target = WindowedPosterior(joint, None, (1,))
    target.narrow_window(vector.prior_median[target.indices], np.eye(len(target.indices)), 0.1)
    states = vector.prior_draws.reshape(8, -1, vector.size)
    shifts, error = estimate_window_correction(target, states)
    assert error == np.inf and shifts.max() < 20


@pytest.fixture(scope="module")
def faint():
    """An image, and each count's share of its evidence, by brute force over the prior."""
    data, rng, totals = small_image(0.009), np.random.default_rng(0), []
    for _ in range(40):
        with np.errstate(over="ignore"):
            each = images(data, table_1(data, 2000, 3, rng), rng.uniform(0.7, 1.3, 2000))
        totals.append(log_likelihoods(data, each))
    return data, special.logsumexp(np.vstack(totals), axis=0) - np.log(4 * 80_000)


@pytest.mark.parametrize("method", ["smc", "annealed"])
@pytest.mark.slow
def test_a_faint_image_against_brute_force(method, faint, monkeypatch):
    if method == "annealed":  # as if the chains had deserted the first anchors
        tune_chains = Chains.tune_chains

        def tune_unmatched(*arguments):
            state = tune_chains(*arguments)
            return replace(state, matched=state.extra_blob_penalty > 0)

        monkeypatch.setattr(Chains, "tune_chains", tune_unmatched)
        monkeypatch.setattr(BlobSampler, "choose_beta", lambda *_: 0.3)
    data, by_count = faint
    idata = sample(small_model(data, 3, **QUIET))
    assert pl.log_evidence(idata)[0] == pytest.approx(special.logsumexp(by_count), abs=0.2)
    np.testing.assert_allclose(pl.count_probability(idata), special.softmax(by_count), atol=0.05)


@pytest.mark.slow
def test_a_bright_blob_against_importance_sampling():
    """The blob comes from a Student-t, and each hyperparameter is summed over a grid."""
    data, keys = (
        small_image(0.25, size=14),
        ["peak", "width", "slope", "x", "y", "axis_ratio", "angle"],
    )
    idata, reach = sample(small_model(data, 1, radius=1.0, **QUIET)), data.radius
    draws = np.transpose([idata["blobs"][f"source::{key}"].values.ravel() for key in keys])
    draws[:, :3], draws[:, 6] = np.log(draws[:, :3]), (draws[:, 6] + 90) % 180 - 90
    proposal = stats.multivariate_t(draws.mean(axis=0), np.cov(draws.T), df=5, seed=0)
    points = proposal.rvs(4000)
    blobs = dict(
        zip(keys, np.hstack([np.exp(points[:, :3]), points[:, 3:]]).T[..., None], strict=True)
    )

    def grid(low, high, count=40):
        return np.geomspace(low, high, 2 * count + 1)[1::2]

    def box(value, low, high, sd):
        return (special.ndtr((high - value) / sd) - special.ndtr((low - value) / sd)) / (high - low)

    mean, sd = np.log(grid(0.1, 10, 600))[:, None], grid(0.01, 2)
    kept = box(mean, np.log(0.1), np.log(10), sd) * np.log(100)
    nodes = np.linspace(*np.quantile(points[:, 2], [0, 1]), 50)
    slope = [np.mean(stats.norm.pdf(node, mean, sd) / kept) for node in nodes]
    spread, ratio = 2 * reach * grid(1e-3, 1), blobs["width"] / (2 * reach * grid(1e-3, 1))
    prior = (
        box(np.log(blobs["peak"] / data.brightness), np.log(1e-3), np.log(1e3), grid(0.03, 2)).mean(axis=1)
        * (ratio * np.exp(-ratio)).mean(axis=1)
        * np.interp(points[:, 2], nodes, slope)
        * (box(blobs["x"], -reach, reach, spread) * box(blobs["y"], -reach, reach, spread)).mean(axis=1)
        * (abs(points[:, 5] - 0.55) < 0.45) * (abs(points[:, 6]) < 90) / (0.9 * 180) / 2
    )  # fmt: skip
    log_weights = log_likelihoods(data, images(data, blobs, 1.0))[:, 1] - proposal.logpdf(points)
    expected = special.logsumexp(log_weights, b=prior / len(points))
    assert pl.log_evidence(idata)[0] == pytest.approx(expected, abs=0.2)
    assert "raise max_blobs" in " ".join(pl.problems(idata))


@pytest.mark.slow
def test_pure_noise_does_not_favour_blobs():
    data = small_image(1e-9)
    idata = sample(small_model(data, 3, **QUIET))
    nothing = stats.norm.logpdf(data.image, 0, NOISE).sum()
    assert pl.log_evidence(idata)[0] - nothing < 1
    assert pl.log_evidence(sample(small_model(data, 0, **QUIET)))[0] == pytest.approx(
        nothing, abs=0.1
    )
    assert "No lensed source" in " ".join(pl.problems(idata))


@pytest.fixture(scope="module")
def two_bands():
    """A blue and a red blob, on different grids and in different units, one with no noise map."""
    bands = {}
    for name, (blue, red), pixel, size, unit in [
        ("g", (1, 0.3), 0.14, 30, 1e-3),
        ("i", (0.3, 1), 0.2, 21, 50),
    ]:
        source = pl.Sersic("a", blue * unit, 0.12, 0.8, 0.1, 0, 0.25, 0.1)
        source += pl.Sersic("b", red * unit, 0.1, 1.1, 0, -0.1, -0.1, -0.2)
        bands[name] = pl.simulate(
            pl.SIE("lens", **TRUTH), source, shape=(size, size), pixel_scale=pixel,
            noise=0.06 * unit, psf_fwhm=2 * pixel, random_seed=size,
        )  # fmt: skip
    bands["i"] = pl.Imaging(bands["i"].image, None, bands["i"].psf, 0.2)
    with pm.Model() as model:
        source = pl.BlobSource("source", 3, width=pm.Gumbel("width", 0.1, 0.02, shape=3))
        pl.LensedImage("image", pl.SIE("lens"), source, observed=bands)
    return model, sample(model, draws=100, budget_scale=0.08)


@pytest.mark.slow
def test_two_bands_share_a_lens_and_blobs(two_bands):
    idata = two_bands[1]
    table, summary = pl.quantities(idata), az.summary(idata, round_to="none")
    for key, truth in TRUTH.items():
        assert abs(table["mean"][key] - truth) < 3 * table["sd"][key] < 0.06
    assert pl.count_probability(idata).idxmax() == 2
    assert idata["lensing/image0/band1"]["fitted_noise"].median() == pytest.approx(3.0, rel=0.1)
    assert not any("::peak" in name or name.startswith("width") for name in summary.index)
    assert pl.problems(idata) == []


@pytest.mark.slow
def test_blob_plots_work_on_a_reopened_result(two_bands, tmp_path):
    two_bands[1].to_netcdf(tmp_path / "fit.nc")
    idata = az.from_netcdf(tmp_path / "fit.nc")
    assert set(pl.posterior_predictive(idata).children) == {"g", "i"}
    figures = [
        plot(idata) for plot in (pl.plot_fit, pl.plot_blobs, pl.plot_source_draws, pl.plot_colour)
    ]
    for figure in [*figures, pl.plot_prior(two_bands[0], draws=6, random_seed=0)]:
        figure.canvas.draw()
    plt.close("all")


def test_blobs_with_different_priors_are_refused():
    with pm.Model() as model:
        source = pl.BlobSource("source", 2, x=pm.Normal("x", [0, 1], 0.1))
        pl.LensedImage("image", pl.SIE("lens"), source, small_image(0.1))
    with pytest.raises(ValueError, match="same independent prior"):
        sample(model)


@given(st.floats(-1, 1))
def test_half_of_a_sersic_profile_lies_inside_its_effective_radius(log_index):
    n = 10**log_index
    b = special.gammaincinv(2 * n, 0.5)
    radii = np.array([0.01, 0.5, 0.7, 0.75])
    values = pl.Sersic("light", 3e-5, 0.7, n, axis_ratio=0.25, angle=90, x=0, y=0)(0, 2 * radii)
    np.testing.assert_allclose(
        values, 3e-5 * np.exp(-b * ((radii / 0.7) ** (1 / n) - 1)), rtol=1e-5
    )
    log_radii = np.linspace(np.log(1e-7), np.log(1e7), 4001)  # in effective radii
    profile = pl.Sersic("light", 1.0, 0.7, n, 0, 0, 0, 0)(0.7 * np.exp(log_radii), 0)
    enclosed = integrate.cumulative_trapezoid(profile * np.exp(2 * log_radii), initial=0)
    assert enclosed[2000] / enclosed[-1] == pytest.approx(0.5, abs=1e-3)


def test_a_cusp_does_not_alias():
    x, y = Footprint(pl.Imaging(np.zeros((60, 60)), 1.0, [[1]], 0.1), 2).rays
    rows = [
        [[0, np.log(0.15 / 7.67**4), 0.25, shift, shift, 0, 0]] for shift in np.linspace(0, 0.05, 9)
    ]
    soft, sharp = (
        [pl.ops.sersic.evaluate([x, y], row, core).sum() for row in rows] for core in (0.025, 0)
    )
    assert np.ptp(soft) < 0.02 * np.mean(soft) < np.ptp(sharp) / 50


@pytest.mark.slow
def test_a_sum_of_sersic_profiles_is_found_unaided(two_bands):
    data = get_lens_systems(two_bands[0])[0].data["g"]
    idata = sample(
        build_lens_model(data, source=lambda: pl.Sersic("a") + pl.Sersic("b")), draws=100
    )
    found = sorted(float(idata["posterior"][f"{name}::x"].mean()) for name in "ab")
    np.testing.assert_allclose(found, [-0.1, 0.25], atol=0.04)
    assert pl.problems(idata) == []
