import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from conftest import QUICK_FIT, TRUTH, build_lens_model, clumps, render_gaussian, simulate_ring
from numba.core import event
from scipy import integrate, special, stats

import pymc_lensing as pl
from pymc_lensing.inference.search.lens import pilot_cache
from pymc_lensing.models.copying import get_lens_systems
from pymc_lensing.models.pixels.inversion import SourceFrame
from pymc_lensing.sampling.density import Density
from pymc_lensing.sampling.optimisation import Mode, select_modes
from pymc_lensing.sampling.parameter_vector import ParameterVector
from pymc_lensing.sampling.thread_pool import create_thread_pool


def sample(model, seed=0, **options):
    return pl.sample(model, random_seed=seed, progressbar=False, **options)


def assert_evidence(idata, expected):
    value, error = pl.log_evidence(idata)
    assert abs(value - expected) < min(3 * error, 0.2)


def test_a_curved_posterior():
    with pm.Model() as model:
        x, y = pm.Normal("x", 0, 1), pm.Normal("y", 0, 2)
        pm.Normal("seen", y - x**2, 0.05, observed=-1.0)
    marginal = stats.norm(0, np.hypot(2, 0.05)).pdf
    expected = integrate.quad(lambda x: stats.norm.pdf(x) * marginal(x**2 - 1), -8, 8)[0]
    assert_evidence(sample(model), np.log(expected))


def test_two_modes_get_their_shares():
    modes = [(0.25, -3.0, 0.1), (0.75, 4.0, 0.2)]
    with pm.Model() as model:
        x = pm.Uniform("x", -10, 10, shape=4)
        terms = [
            np.log(share) + pm.logp(pm.Normal.dist(mu, sd), x).sum() for share, mu, sd in modes
        ]
        pm.Potential("likelihood", pt.logaddexp(*terms))
    idata = sample(model)
    assert_evidence(idata, -4 * np.log(20))
    assert float((idata["posterior"]["x"] > 0).mean()) == pytest.approx(0.75, abs=0.03)


def test_a_narrow_posterior_and_an_initval():
    with pm.Model() as model:
        pm.Normal("seen", pm.Normal("x", 0, 100, initval=0.5), 1e-5, observed=3.0)
    idata = sample(model, chains=2, draws=700)
    assert_evidence(idata, stats.norm.logpdf(3, 0, 100))
    assert idata["posterior"]["x"].shape == (2, 700)
    assert float(idata["posterior"]["x"].std()) == pytest.approx(1e-5, rel=0.1)


def test_a_funnel():
    data, errors = (
        np.array([28, 8, -3, 7, -1, 1, 18, 12]),
        np.array([15, 10, 16, 11, 9, 11, 10, 18]),
    )
    with pm.Model() as model:
        pm.Normal(
            "seen", pm.Normal("x", 0, pm.HalfNormal("spread", 10), shape=8), errors, observed=data
        )

    def integrand(spread):
        return (
            stats.halfnorm.pdf(spread, 0, 10)
            * stats.norm.pdf(data, 0, np.hypot(errors, spread)).prod()
        )

    expected = np.log(integrate.quad(integrand, 0, 80, epsabs=0)[0])
    assert_evidence(sample(model, draws=400), expected)


@pytest.mark.parametrize("size", [2, 3])
def test_an_ordered_prior_is_normalised(size):
    """A likelihood that no permutation changes has the same evidence under either prior."""
    with pm.Model() as model:
        ordered = pm.distributions.transforms.ordered
        x = pm.Normal("x", shape=size, transform=ordered, initval=np.arange(size))
        pm.Normal("seen", x.sum(), 0.5, observed=1.0)
    assert_evidence(sample(model), stats.norm.logpdf(1, 0, np.sqrt(size + 0.25)))


@pytest.mark.parametrize(
    ("prior", "message"), [(pm.Flat, "proper"), (lambda n: pm.Poisson(n, 1), "discrete")]
)
def test_unsuitable_priors_are_refused(prior, message):
    with pm.Model() as model:
        pm.Normal("seen", prior("x"), observed=1.0)
    with pytest.raises(ValueError, match=message):
        sample(model)


@pytest.mark.parametrize("wings", [0.0, 0.08])
def test_a_small_lens_against_a_grid_and_stock_smc(wings):
    """With wings on the PSF, `sample` takes its shortcut and must correct for it."""
    psf = np.pad(pl.gaussian_psf(0.3, 0.15)[2:-2, 2:-2], 9) * (1 - wings)
    halo = render_gaussian(len(psf), [len(psf) // 2] * 2, 4.0)
    psf += wings * halo / halo.sum()
    data = pl.simulate(
        pl.SIE("l", **TRUTH),
        clumps,
        shape=(26, 26),
        pixel_scale=0.15,
        noise=3e-4,
        psf=psf,
        random_seed=0,
    )
    with pm.Model() as model:
        lens = pl.SIE("lens", **TRUTH | {"einstein_radius": pm.Normal("radius", 1.3, 0.05)})
        pl.LensedImage("image", lens, pl.PixelSource("source", nodes=40), data, noise_scale=1.0)
    idata, logp = sample(model, second_prior=False, draws=500), model.compile_logp()
    assert bool(wings) == get_lens_systems(model)[0].get_grids()[0].psf_wing_light.any()
    radii, weights = np.linspace(1.2, 1.4, 61), np.linspace(-5, 3, 41)
    grid = [logp({"radius": r, "source::weight_log__": w}) for r in radii for w in weights]
    expected = special.logsumexp(grid) + np.log(np.diff(radii)[0] * np.diff(weights)[0])
    assert_evidence(idata, expected)
    if not wings:
        stock = pm.sample_smc(200, model=model, chains=1, random_seed=0, progressbar=False)
        assert pl.log_evidence(stock)[0] == pytest.approx(expected, abs=0.7)


def test_the_lens_is_recovered_with_no_starting_guess(fitted):
    table = pl.quantities(fitted[1])
    for key, truth in TRUTH.items():
        assert abs(table["mean"][key] - truth) < 3 * table["sd"][key] < 0.03
    assert pl.log_evidence(fitted[1])[1] < 0.2
    assert pl.problems(fitted[1]) == []


def test_the_source_s_frame_and_outline_leave_the_lens_free():
    """A frame that the seeing widens, or an outline with detail, makes a double's errors too small."""
    lens, width = pl.SIE("lens", **TRUTH), 0.08
    data = pl.simulate(
        lens, lambda x, y: np.exp(-((x - 0.45) ** 2 + y**2) / (2 * width**2)), shape=(34, 38),
        pixel_scale=0.12, noise=0.004, psf_fwhm=0.5, random_seed=0,
    )  # fmt: skip
    pl.adapt(model := build_lens_model(data))
    [system] = get_lens_systems(model)
    [band], [grid] = system.bands, system.get_grids()
    rays = lens.trace_rays(band.tensors["points"]).eval(mode="FAST_COMPILE")
    frame = SourceFrame.measure(rays, grid.build_arrays(band).ray_weights)
    assert frame.radius == pytest.approx(2**0.5 * width, rel=0.3)
    assert not grid.prior_includes_peaks


@pytest.mark.slow
def test_a_lens_with_two_modes_gets_both():
    """The data fix only the square of `root`, so its signs share the posterior as the prior does."""
    with pm.Model() as model:
        radius = pm.Normal("root", 0.2, 1.0) ** 2
        lens = pl.SIE("lens", **TRUTH | {"einstein_radius": radius})
        pl.LensedImage("image", lens, pl.PixelSource("source", nodes=100), simulate_ring())
    idata = sample(model, second_prior=False)
    expected = special.expit(2 * 0.2 * 1.3**0.5)
    assert float((idata["posterior"]["root"] > 0).mean()) == pytest.approx(expected, abs=0.05)
    assert pl.quantities(idata)["mean"]["einstein_radius"] == pytest.approx(1.3, abs=0.01)


def test_a_seed_fixes_the_result_on_any_number_of_cores(fitted):
    pilot_cache.clear()
    again = sample(build_lens_model(simulate_ring()), seed=1, cores=1)
    assert again["posterior"].to_dataset().equals(fitted[1]["posterior"].to_dataset())
    assert pl.log_evidence(again) == pl.log_evidence(fitted[1])


def test_the_flux_unit_changes_the_evidence_by_its_jacobian_alone():
    data, values = simulate_ring(), []
    for flux in (1, 3.7e8):
        pilot_cache.clear()
        scaled = pl.Imaging(data.image * flux, 8e-5 * flux, data.psf, 0.12, mask=data.mask)
        idata = sample(build_lens_model(scaled), second_prior=False)
        values.append(pl.log_evidence(idata)[0] + data.mask.sum() * np.log(flux))
    assert values[1] == pytest.approx(values[0], abs=0.1)


def test_other_units_change_nothing_and_compile_nothing(fitted):
    data, flux, angle = simulate_ring(), 1e8, 0.25
    other = pl.Imaging(data.image * flux, 8e-5 * flux, data.psf, 0.12 * angle)
    other = other.annulus(0.6 * angle, 1.95 * angle)
    with event.install_recorder("numba:compile") as compilations:
        idata = sample(build_lens_model(other), second_prior=False)
    assert not compilations.buffer
    expected = pl.log_evidence(fitted[1])[0] - data.mask.sum() * np.log(flux)
    # Another angular unit changes the search's rounding, and so the grid. On one grid it is exact.
    assert pl.log_evidence(idata)[0] == pytest.approx(expected, abs=1.0)
    scaled = {key: value * (1 if key in ("e1", "e2") else angle) for key, value in TRUTH.items()}
    models = build_lens_model(data, **TRUTH), build_lens_model(other, **scaled)
    before, after = (m.compile_logp(mode="FAST_COMPILE")(m.initial_point()) for m in models)
    assert after == pytest.approx(before - data.mask.sum() * np.log(flux), abs=1e-5)
    ours, theirs = pl.quantities(idata), pl.quantities(fitted[1])
    for key, unit in (("einstein_radius", angle), ("e1", 1), ("magnification", 1)):
        assert abs(ours["mean"][key] / unit - theirs["mean"][key]) < 0.6 * theirs["sd"][key]


def test_the_true_family_wins_decisively():
    data = simulate_ring(pl.PowerLaw("lens", slope=1.6, **TRUTH), noise=3e-5)
    families = {"sie": pl.SIE, "pl": pl.PowerLaw}
    table = pl.compare(
        {
            name: sample(build_lens_model(data, f), draws=100, **QUICK_FIT)
            for name, f in families.items()
        }
    )
    assert list(table.index) == ["pl", "sie"]
    assert list(table["decisive"]) == [False, True]


def shift_evidence(idata, first, second):
    other = idata.copy(deep=True)
    other["sample_stats"]["log_marginal_likelihood"] += first
    other["sample_stats"]["second_prior_log_marginal_likelihood"] += second
    return other


def test_a_verdict_must_survive_the_second_prior(fitted):
    idata = fitted[1]
    skipped = shift_evidence(idata, -30, -30)
    skipped["sample_stats"].attrs["second_prior"] = "skipped"
    shifts = {"best": (0, 0), "close": (-np.log(3), -20), "reversed": (-20, 3), "beaten": (-21, -8)}
    table = pl.compare(
        {name: shift_evidence(idata, *s) for name, s in shifts.items()} | {"untested": skipped}
    )
    assert list(table["decisive"]) == [False, False, False, True, False]
    np.testing.assert_allclose(table["probability"][:2], [0.75, 0.25], atol=1e-6)
    assert table["second_prior_shift"]["reversed"] == pytest.approx(23)


def test_doubts_about_a_fit_reach_the_verdict(fitted):
    best = fitted[1]
    rough, remeshed, distant = (shift_evidence(best, -gap, -gap) for gap in (15, 15, 40))
    for idata in (rough, distant):
        idata["sample_stats"]["rough"].values[:] = True
    remeshed["lensing/image0/band0"]["mesh_points"] *= 2
    table = pl.compare({"best": best, "rough": rough, "remeshed": remeshed, "distant": distant})
    assert list(table.index[table["decisive"]]) == ["distant"]
    assert "rough" in table["caveat"]["rough"]
    assert "different meshes" in table["caveat"]["remeshed"]
    doubtful = best.copy(deep=True)
    doubtful.attrs["problems"] = '["The residuals are poor."]'
    assert not pl.compare({"best": doubtful, "distant": distant})["decisive"].any()


def test_fits_of_different_data_are_not_compared(fitted):
    other = fitted[1].copy(deep=True)
    other["observed_data"]["image"][17, 8] = 0
    with pytest.raises(ValueError, match="different pixels or data"):
        pl.compare({"one": fitted[1], "other": other})


def test_a_graph_is_reused_for_new_data_but_not_for_a_new_prior():
    def logp(width, value):
        with pm.Model() as model, create_thread_pool(1) as pool:
            pm.Normal("y", pm.Normal("mean", 0, width), observed=pm.Data("data", [value]))
            density = Density(ParameterVector(model), model.logp(), pool)
            expected = stats.norm.logpdf([0.5, value], [0, 0.5], [width, 1]).sum()
            assert density.compute_logp(np.array([[0.5]]))[0] == pytest.approx(expected)
            return density.get_function(has_gradient=False).dispatcher

    assert logp(2.0, 0.3) is logp(2.0, 0.9) is not logp(2.001, 0.9)


def test_one_ridge_does_not_crowd_a_rival_off_the_shortlist():
    ridge = [Mode(np.array([0.1 * i, 0]), 1e-6 * np.eye(2), -0.1 * i) for i in range(8)]
    rival, spare, hopeless = (
        Mode(np.array([0, y]), np.eye(2), logp) for y, logp in ((3, -4), (-3, -5), (9, -50))
    )
    for others, added in ([rival, spare, hopeless], [-4]), ([hopeless], []):
        kept = select_modes(ridge + others, 5, np.ones(2))
        assert [mode.logp for mode in kept] == [mode.logp for mode in ridge[:5]] + added
