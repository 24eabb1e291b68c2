"""Lenses behind a galaxy that is unlike the model, with neighbours and no mask."""

import re

import numpy as np
import pymc as pm
import pytest
from astropy.wcs import WCS
from conftest import QUICK_FIT, TRUTH, build_lens_model, build_sky_header, clumps, simulate_ring

import pymc_lensing as pl

NOISE, OPTIONS = 8e-5, {"shape": (64, 64), "pixel_scale": 0.12, "psf_fwhm": 0.25}
BULGE = pl.Sersic("bulge", 2e-3, 0.5, 4, x=0.02, y=-0.03, axis_ratio=0.8, angle=160)
DISC = pl.Sersic("disc", 6e-4, 1.5, 1, x=0.02, y=-0.03, axis_ratio=0.6, angle=20)
NEIGHBOUR = pl.Sersic("neighbour", 8e-4, 0.15, 1, 0, 0, 0.3, 2.3)


def unlensed(light):
    return pl.simulate(pl.Shear("none", 0, 0), light, noise=1e-12, oversample=11, **OPTIONS).image


def cutout(light, source=clumps):
    data = pl.simulate(pl.SIE("lens", **TRUTH), source, noise=NOISE, random_seed=3, **OPTIONS)
    return data.with_image(data.image + unlensed(light) + 2e-4)


def fit(data, lens_light, source=None, lens=None, **options):
    with pm.Model():
        light = source() if source else pl.PixelSource("source", nodes=170)
        pl.LensedImage(
            "image", lens or pl.SIE("lens"), light, data, lens_light and lens_light("light")
        )
        return pl.sample(draws=100, random_seed=0, progressbar=False, second_prior=False, **options)


def assert_recovered(idata):
    table = pl.quantities(idata)
    for key, truth in TRUTH.items():
        assert abs(table["mean"][key] - truth) < 3 * table["sd"][key] < 0.04
    assert pl.problems(idata) == []


def test_an_unattended_fit_behind_a_twisted_galaxy():
    data = cutout(BULGE + DISC + NEIGHBOUR)
    data.image[40, 24] += 0.03
    data = pl.auto_mask(data)
    x, y = data.coordinates
    assert not data.mask[40, 24] and not data.mask[np.hypot(x - 0.3, y - 2.3) < 0.3].any()
    assert data.mask[abs(np.hypot(x, y) - 1.3) < 0.2].mean() > 0.98
    idata = fit(data, pl.MultiGaussian)
    assert_recovered(idata)
    galaxy = unlensed(BULGE + DISC) + 2e-4
    assert np.nanstd(data.image - galaxy - pl.lens_subtracted(idata)) < NOISE


def test_modelling_absent_light_gives_the_same_lens(fitted):
    ours, theirs = (
        pl.quantities(
            fit(simulate_ring(), pl.MultiGaussian, lambda: pl.PixelSource("source", nodes=100))
        ),
        pl.quantities(fitted[1]),
    )
    for key in TRUTH:
        assert abs(ours["mean"][key] - theirs["mean"][key]) < 1.5 * theirs["sd"][key]


def test_sersic_light_with_a_sersic_source():
    data = cutout(BULGE, pl.Sersic("source", 1e-3, 0.15, 1, 0.1, 0, 0.1, 0.05)).annulus(0, 2.6)
    idata = fit(data, pl.Sersic, lambda: pl.Sersic("source"))
    assert_recovered(idata)
    for key, truth in {"index": 4, "effective_radius": 0.5, "intensity": 2e-3}.items():
        assert float(idata["posterior"][f"light::{key}"].mean()) == pytest.approx(truth, rel=0.06)


def test_a_galaxy_that_lenses_nothing_is_not_trusted():
    light = BULGE + NEIGHBOUR
    idata = fit(pl.auto_mask(cutout(light, lambda x, y: 0 * x)), pl.MultiGaussian, **QUICK_FIT)
    assert re.search("No lensed source|this may be no lens", " ".join(pl.problems(idata)))


def test_pixelised_bands_on_different_grids_with_an_offset():
    """The second is rolled by 90 degrees, and its WCS is half a pixel out."""
    shifted = pl.SIE("lens", **TRUTH | {"x": TRUTH["x"] + 0.08})
    red = pl.simulate(
        shifted,
        lambda x, y: 40 * clumps(x - 0.08, y),
        shape=(28, 28),
        pixel_scale=0.16,
        noise=3e-3,
        psf_fwhm=0.35,
        random_seed=1,
    )
    blue = simulate_ring()
    bands = {
        "blue": pl.Imaging(blue.image, NOISE, blue.psf, wcs=WCS(build_sky_header(0.12))),
        "red": pl.Imaging(
            np.rot90(red.image),
            3e-3,
            red.psf,
            wcs=WCS(build_sky_header(0.16, 90, pixel=(14.5, 14.5))),
        ),
    }
    idata = fit({name: data.annulus(0.6, 1.95) for name, data in bands.items()}, None)
    assert_recovered(idata)
    offsets = idata["posterior"]["image::offset"].values.reshape(-1, 2)
    np.testing.assert_array_less(abs(offsets.mean(axis=0) - [-0.08, 0]), 3.5 * offsets.std(axis=0))
    assert offsets.std(axis=0).max() < 0.02
    assert pl.quantities(idata)["mean"]["position_angle"] == pytest.approx(71.6, abs=3)
    pl.plot_colour(idata).canvas.draw()


def test_one_band_s_lens_reconstructs_another(fitted):
    idata = fit(simulate_ring(seed=5), None, lens=pl.fitted_lens(fitted[1]))
    assert set(idata["posterior"]) == {"source::weight", "image::noise_scale"}
    assert pl.problems(idata) == []


def test_positions_guide_the_search_and_leave_the_evidence(fitted):
    marked = simulate_ring().with_positions([(1.38, 0.2), (-1.1, -0.5)])
    models = [build_lens_model(data) for data in (simulate_ring(), marked)]
    plain, guided = (m.compile_logp(mode="FAST_COMPILE")(m.initial_point()) for m in models)
    assert guided == plain
    idata = fit(marked, None, lambda: pl.PixelSource("source", nodes=100))
    # The search ends at a slightly different lens, to which the source's grid is fitted.
    assert pl.log_evidence(idata)[0] == pytest.approx(pl.log_evidence(fitted[1])[0], abs=1.0)


@pytest.mark.parametrize("seed", range(12))
def test_the_mask_keeps_every_image(seed):
    """The inner image of a double or a cusp can wrap furthest round the lens."""
    rng = np.random.default_rng(seed)
    lens = pl.PowerLaw(
        "lens",
        1.6,
        x=0,
        y=0,
        slope=rng.uniform(1.7, 2.1),
        axis_ratio=rng.uniform(0.5, 0.6),
        angle=0,
    )
    x, y = rng.uniform(0.2, 0.45) * np.array([np.cos(turn := rng.uniform(0, np.pi)), np.sin(turn)])
    source = pl.Sersic("source", 1, 0.2, 1, 0.1, 0, x, y)
    data = pl.simulate(lens, source, noise=0.05, random_seed=0, **OPTIONS | {"psf_fwhm": 0.4})
    assert pl.auto_mask(data, lens_light=False).mask[data.image > 0.4].all()
