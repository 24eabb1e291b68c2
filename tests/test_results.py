import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from conftest import QUICK_FIT, TRUTH, build_lens_model, clumps, simulate_ring
from hypothesis import given
from hypothesis import strategies as st

import pymc_lensing as pl
from pymc_lensing.results.geometry import build_square_grid, find_critical_curves, unwrap_angles
from pymc_lensing.results.physical import Distances
from pymc_lensing.tensors import evaluate_fixed

HORSESHOE = Distances.between((0.44, 2.379))


def test_table_2_isothermal():
    physical = HORSESHOE.convert({"einstein_radius": 5.0, "axis_ratio": 0.76})
    assert physical["kappa0"] == pytest.approx(2.50, abs=0.002)
    assert physical["einstein_radius_kpc"] == pytest.approx(28.43, abs=0.01)
    assert physical["velocity_dispersion"] == pytest.approx(496.7, abs=0.1)
    assert 110 / HORSESHOE.kpc_per_arcsec / np.sqrt(0.89) == pytest.approx(20.51, abs=0.01)


@pytest.mark.parametrize(
    ("family", "shape", "kappa0", "mass"),
    [
        (pl.PowerLaw, {"axis_ratio": 0.78, "slope": 1.96}, 2.30, 5.06e12),
        (pl.NFW, {"axis_ratio": 0.89, "scale_radius": 20.51}, 0.118, 5.01e12),
    ],
)
def test_table_2_masses(family, shape, kappa0, mass):
    radii = np.linspace(4, 6, 200)
    radius = np.interp(
        kappa0, HORSESHOE.convert({"einstein_radius": radii, **shape})["kappa0"], radii
    )
    outward = np.exp(2j * np.pi * np.arange(64) / 64)
    circle = outward * 28.4 / HORSESHOE.kpc_per_arcsec
    lens = family("lens", radius, x=0, y=0, angle=0, **shape)
    across, up = map(evaluate_fixed, lens.deflection(circle.real, circle.imag))
    mean_convergence = ((across + 1j * up) / circle).real.mean()
    assert mean_convergence * np.pi * 28.4**2 * HORSESHOE.critical_density == pytest.approx(
        mass, rel=2e-3
    )


@given(st.floats(0, 180))
def test_angles_near_the_wrap_stay_together(centre):
    assert unwrap_angles((centre + np.linspace(-5, 5, 11)) % 180).std() == pytest.approx(10**0.5)


def test_an_sie_critical_curve_is_its_einstein_ellipse():
    axis = np.linspace(-2, 2, 240)
    rays = evaluate_fixed(
        pl.SIE("lens", 1.2, x=0, y=0, axis_ratio=0.6, angle=0).trace_rays(
            build_square_grid(axis, axis)
        )
    )
    x, y = find_critical_curves(axis, axis, rays)[0]
    radii = np.sqrt(0.6 * x**2 + y**2 / 0.6)
    np.testing.assert_allclose(radii[np.isfinite(radii)], 1.2, rtol=1e-3)


def test_derived_quantities_match_the_truth(fitted):
    table = pl.quantities(fitted[1], redshifts=(0.44, 2.379), absolute_magnitude=-20.35)
    axis = np.linspace(-2.5, 2.5, 400)
    grid = build_square_grid(axis, axis)
    flux = clumps(*grid).sum()
    magnification = clumps(*evaluate_fixed(pl.SIE("lens", **TRUTH).trace_rays(grid))).sum() / flux
    assert table["mean"]["magnification"] == pytest.approx(magnification, rel=0.1)
    assert table["mean"]["source_flux"] == pytest.approx(
        flux * (np.diff(axis)[0] / 0.12) ** 2, rel=0.1
    )
    assert table["mean"]["axis_ratio"] == pytest.approx(0.9 / 1.1, abs=0.02)
    assert table["mean"]["angle"] == pytest.approx(161.6, abs=3)
    assert table["mean"]["ring_mass"] == pytest.approx(5.123e12 * (1.3 / 5) ** 2, rel=0.015)
    assert table["mean"]["mass_to_light"] == pytest.approx(table["mean"]["ring_mass"] / 1e10)


def test_a_reopened_result_does_everything(fitted, tmp_path):
    fitted[1].to_netcdf(tmp_path / "fit.nc")
    idata = az.from_netcdf(tmp_path / "fit.nc")
    assert pl.log_evidence(idata) == pl.log_evidence(fitted[1])
    assert pl.quantities(idata).equals(pl.quantities(fitted[1]))
    assert idata.attrs["format"] == 2
    az.plot_dist(idata)
    az.plot_pair(idata, var_names=["lens::e1", "lens::einstein_radius"])
    figures = [plot(idata) for plot in (pl.plot_fit, pl.plot_source, pl.plot_regularisation)]
    figures += [
        pl.plot_comparison({"a": idata, "$b": idata}),
        pl.plot_lensed_part(idata, lambda x, y: y > 0),
    ]
    for figure in [*figures, pl.plot_prior(fitted[0], draws=4)]:
        figure.canvas.draw()
    plt.close("all")


def test_independent_runs_agree_as_their_distinct_draws_imply(fitted):
    draws = fitted[1]["posterior"].to_dataset()[[f"lens::{key}" for key in TRUTH]].to_dataarray()
    distinct_count = float(fitted[1]["sample_stats"]["distinct_draws"].mean())
    scatter = draws.mean("draw").std("chain", ddof=1) / draws.std(("chain", "draw"))
    assert distinct_count > 0.5 * draws.sizes["draw"]
    assert float(np.sqrt((scatter**2).mean() * distinct_count)) < 2


def test_the_images_of_the_parts_add_up_to_the_model(fitted):
    north, south = (
        pl.lensed_part(fitted[1], w) for w in (lambda x, y: y > -0.05, lambda x, y: y <= -0.05)
    )
    model = fitted[1]["lensing/image0/band0"]["model"].values
    np.testing.assert_allclose(north + south, model, atol=0.05 * np.nanmax(model))
    assert 0.15 < np.nansum(south) / np.nansum(model) < 0.45


def test_predicted_images_differ_from_the_data_by_noise(fitted):
    drawn = pl.posterior_predictive(fitted[1], random_seed=0)
    assert np.nanstd(drawn["image"].values - simulate_ring().image) == pytest.approx(
        2**0.5 * 8e-5, rel=0.1
    )


def list_problems(model):
    return " ".join(
        pl.problems(
            pl.sample(
                model, draws=100, random_seed=0, progressbar=False, second_prior=False, **QUICK_FIT
            )
        )
    )


def test_understated_noise_is_a_problem():
    data = simulate_ring()
    assert "residuals are poor" in list_problems(
        build_lens_model(pl.Imaging(data.image, 5e-5, data.psf, 0.12, mask=data.mask))
    )


def test_a_prior_that_excludes_the_truth_is_a_problem():
    with pm.Model() as model:
        lens = pl.SIE("lens", einstein_radius=pm.Uniform("radius", 1.0, 1.285))
        pl.LensedImage("image", lens, pl.PixelSource("source", nodes=100), simulate_ring())
    assert "radius lies against the edge of its prior" in list_problems(model)


def test_a_source_that_copies_the_arcs_is_a_problem():
    assert "copies the arcs" in list_problems(
        build_lens_model(simulate_ring(), **TRUTH | {"einstein_radius": 0.2})
    )


def test_blank_sky_is_a_problem():
    data = simulate_ring()
    blank = data.with_image(np.random.default_rng(0).normal(0, 8e-5, data.image.shape))
    assert "No lensed source" in list_problems(build_lens_model(blank))


def test_images_that_only_the_mask_hides_are_a_problem():
    """A lens that is too heavy takes the ring for the inner images of a far larger one."""
    data = pl.simulate(
        pl.SIE("lens", **TRUTH), clumps, shape=(60, 60), pixel_scale=0.12, noise=8e-5,
        psf_fwhm=0.25, random_seed=0,
    )  # fmt: skip
    model = build_lens_model(data.annulus(0.6, 1.7), einstein_radius=1.8, e1=0, e2=0, x=0, y=0)
    idata = pl.sample(
        model, draws=100, second_prior=False, random_seed=0, progressbar=False, **QUICK_FIT
    )
    assert "outside the mask that the data lack" in " ".join(pl.problems(idata))
