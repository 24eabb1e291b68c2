import numpy as np
import pytest
from astropy.io import fits
from conftest import build_sky_header, render_gaussian, write_extensions
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, special

import pymc_lensing as pl

IMAGE = np.random.default_rng(0).normal(size=(80, 80))


def integrate_gaussian(centres, width, sigma):
    """Return the flux of a unit Gaussian in squares of side `width`, at `centres` along both axes."""
    profile = special.ndtr((centres + width / 2) / sigma) - special.ndtr(
        (centres - width / 2) / sigma
    )
    return np.outer(profile, profile)


def assert_is_pixel_response(psf, sigma, tolerance=0.01):
    expected = integrate_gaussian(np.arange(len(psf)) - len(psf) // 2, 1, sigma)
    np.testing.assert_allclose(psf, expected, atol=tolerance * expected.max())


def read_psf(psf, **options):
    return pl.read_imaging(IMAGE, 1.0, psf, pixel_scale=0.1, **options).psf


@given(st.floats(-2, 2), st.floats(-2, 2), st.floats(0.65, 2.2), st.integers(24, 25))
def test_every_psf_is_centred(x, y, sigma, size):
    psf = read_psf(render_gaussian(size, (12 + x, 12 + y), sigma))
    np.testing.assert_allclose(ndimage.center_of_mass(psf), np.array(psf.shape) // 2, atol=0.02)


@given(st.sampled_from([2, 2.5, 3, 4, 5]), st.floats(0.5, 1.5), st.sampled_from([0, 0.5]))
def test_an_effective_psf_keeps_its_peak(oversample, sigma, offset):
    centres = (np.arange(-40, 41) + offset) / oversample
    psf = read_psf(integrate_gaussian(centres, 1, sigma), psf_oversample=oversample)
    assert_is_pixel_response(psf, sigma, 0.03)


def test_an_optical_psf_is_integrated_when_stated_or_too_narrow_to_be_effective():
    for sigma, kind in ((0.7, "optical"), (0.25, None)):
        optical = integrate_gaussian(np.arange(-40, 41) / 5, 1 / 5, sigma)
        assert_is_pixel_response(read_psf(optical, psf_oversample=5, psf_kind=kind), sigma)


@pytest.mark.parametrize("scale", [0.013, 0.031, 0.07, 0.1, 0.13])
@pytest.mark.parametrize("keyword", ["PIXELSCL", "PIXSCALE", "PIXSCL", "WCS"])
def test_a_stated_pixel_scale_decides_the_resampling(scale, keyword, tmp_path):
    header = build_sky_header(scale) if keyword == "WCS" else fits.Header({keyword: scale})
    header.update(OVERSAMP=4, DET_SAMP=2)
    model = integrate_gaussian(np.arange(-60, 61) * scale / 0.1, scale / 0.1, 1.4)
    fits.writeto(tmp_path / "psf.fits", model, header)
    assert_is_pixel_response(read_psf(tmp_path / "psf.fits"), 1.4)


def test_a_header_with_two_scales_is_refused_unless_overridden(tmp_path):
    header = build_sky_header(0.1)
    header["PIXSCALE"] = 0.03
    fits.writeto(tmp_path / "psf.fits", integrate_gaussian(np.arange(-9, 10), 1, 1.4), header)
    with pytest.raises(ValueError, match="PIXSCALE.*WCS.*pass psf_oversample"):
        read_psf(tmp_path / "psf.fits")
    assert_is_pixel_response(read_psf(tmp_path / "psf.fits", psf_oversample=1), 1.4)


def test_the_sky_under_a_star_is_subtracted():
    assert_is_pixel_response(read_psf(integrate_gaussian(np.arange(-20, 21), 1, 1.4) + 0.01), 1.4)


@pytest.mark.parametrize(("span", "expected_sigma"), [(80, 2.0), (4000, 1.2)])
def test_a_psfex_model_is_evaluated_at_the_lens_if_the_image_is_its_field(
    span, expected_sigma, tmp_path
):
    """Its terms are 1, x and y. At the image's middle x is 0 and y is 0.25, which gives `wide`."""
    narrow, wide = (integrate_gaussian(np.arange(-15, 16) * 0.7, 1, sigma) for sigma in (1.2, 2.0))
    basis = np.array([narrow, wide, 4 * (wide - narrow)])
    table = fits.BinTableHDU.from_columns(
        [fits.Column("PSF_MASK", f"{basis.size}E", dim="(31,31,3)", array=[basis])]
    )
    table.header.update(
        EXTNAME="PSF_DATA", POLNAXIS=2, POLNAME1="X_IMAGE", POLNAME2="Y_IMAGE", POLNGRP=1, POLDEG1=1,
        POLZERO1=40.5, POLZERO2=20.5, POLSCAL1=span, POLSCAL2=span, PSF_SAMP=0.7, PSFAXIS1=31, PSFAXIS2=31,
    )  # fmt: skip
    table.writeto(tmp_path / "model.psf")
    assert_is_pixel_response(read_psf(tmp_path / "model.psf"), expected_sigma)


def render_moffat(size, fwhm=4, beta=2.5):
    squared_radius = ((np.indices((size, size)) - size // 2) ** 2).sum(axis=0)
    profile = (1 + squared_radius / (fwhm / 2) ** 2 * (2 ** (1 / beta) - 1)) ** -beta
    return profile / profile.sum()


@pytest.mark.parametrize("size", [21, 31])
@pytest.mark.parametrize("sky", [1e-3, 3e-4, -2e-4])
def test_the_sky_is_told_from_the_wings_of_a_star(size, sky):
    star = render_moffat(size)
    psf = read_psf(star + np.random.default_rng(0).normal(sky, 2e-5, star.shape))
    assert psf.max() == pytest.approx(star.max(), rel=0.02)


@pytest.mark.parametrize("size", [11, 21, 31])
@pytest.mark.parametrize(("fwhm", "beta"), [(1, 2.5), (1.5, 2.5), (4, 1.5), (4, 2.5), (6, 1.5)])
def test_a_clean_kernel_is_unchanged(size, fwhm, beta):
    kernel = render_moffat(size, fwhm, beta)
    np.testing.assert_allclose(read_psf(kernel), kernel, atol=1e-9)


@pytest.mark.parametrize("sigma", [0.6, 1.7])
def test_a_hot_pixel_does_not_take_the_centre(sigma):
    star = integrate_gaussian(np.arange(-20, 21), 1, sigma)
    star[5, 7] = star[0, 0] = 2 * star.max()
    assert_is_pixel_response(read_psf(star), sigma)


@pytest.mark.parametrize("is_in_primary", [False, True])
@pytest.mark.parametrize(
    ("cards", "width"),
    [
        ({"PIXELSCL": 0.025}, 0.25),
        ({"CD1_1": -0.025 / 3600, "CD2_2": 0.025 / 3600}, 0.25),
        ({"NXPSFS": 3, "NYPSFS": 3}, 1),
    ],
)
def test_the_sampling_is_read_from_either_header(cards, width, is_in_primary, tmp_path):
    model = integrate_gaussian(np.arange(-40, 41) / 4, width, 0.8)
    path = write_extensions(tmp_path / "psf.fits", PSF=(model, {} if is_in_primary else cards))
    with fits.open(path, mode="update") as hdus:
        hdus[0].header.update(cards if is_in_primary else {})
    assert_is_pixel_response(read_psf(path), 0.8)
