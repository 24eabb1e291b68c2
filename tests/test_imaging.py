import numpy as np
import pytest
from astropy.io import fits
from conftest import render_gaussian
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import pymc_lensing as pl
from pymc_lensing.data.footprint import Footprint

IMAGE, PSF = np.random.default_rng(0).normal(0, 0.02, (40, 44)), pl.gaussian_psf(0.2, 0.05)


def moments(psf):
    offset = np.array(ndimage.center_of_mass(psf)) - (np.array(psf.shape) - 1) / 2
    return offset, np.sqrt(psf.sum(axis=0) @ (np.arange(psf.shape[1]) - psf.shape[1] // 2) ** 2)


@given(st.floats(-11, 8))
def test_a_psf_is_normalised(log_sum):
    np.testing.assert_allclose(pl.Imaging(IMAGE, 0.02, PSF * 10**log_sum, 0.05).psf, PSF)


@pytest.mark.parametrize(
    ("size", "centre", "oversample"),
    [
        (24, (11.5, 11.5), 1),
        (24, (12, 12), 1),
        (25, (10, 13), 1),
        (72, (35.5, 35.5), 3),
        (97, (48, 48), 4),
    ],
)
def test_an_even_off_centre_or_oversampled_psf_does_not_shift_the_lens(size, centre, oversample):
    psf = render_gaussian(size, centre, 2.0 * oversample)
    offset, width = moments(pl.Imaging(IMAGE, 0.02, psf, 0.05, psf_oversample=oversample).psf)
    np.testing.assert_allclose(offset, 0, atol=1e-3)
    assert width == pytest.approx(2.0, rel=0.015)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pixel_scale": None}, "pixel_scale is needed"),
        ({"pixel_scale": 0}, "pixel_scale must be a positive"),
        ({"pixel_scale": -0.1}, "pixel_scale must be a positive"),
        ({"noise": np.ones((4, 4))}, r"noise has shape \(4, 4\)"),
        ({"noise": -1}, "noise must be a positive"),
        ({"image": np.zeros((3, 40, 44))}, "image must be a 2-D"),
        ({"image": IMAGE * np.nan}, "0 usable pixels"),
        ({"psf": -PSF}, "psf must have a positive sum"),
        ({"psf": PSF * np.nan}, "psf holds NaN"),
        ({"psf_kind": "drizzled"}, "psf_kind must be"),
        ({"psf": render_gaussian(301, (150, 150), 20)}, "pass psf_oversample"),
        ({"mask": IMAGE}, "mask must hold only"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        pl.Imaging(**{"image": IMAGE, "noise": 0.02, "psf": PSF, "pixel_scale": 0.05} | changes)


@pytest.mark.parametrize("radii", [(0.8, 0.3), (-1, 1), (5, 6), (0, np.nan)])
def test_a_bad_annulus_is_refused(radii):
    with pytest.raises(ValueError, match="annulus"):
        pl.Imaging(IMAGE, 0.02, PSF, 0.05).annulus(*radii)


def test_unusable_pixels_are_left_out_and_counted():
    image, noise = IMAGE.copy(), np.full(IMAGE.shape, 0.02)
    image[20, 20:22], noise[21, 20:24], image[0, 0] = (
        (np.nan, np.inf),
        (0, np.inf, 1e8, np.nan),
        np.nan,
    )
    clean, data = (
        pl.Imaging(*both, PSF, 0.05).annulus(0, 0.8) for both in [(IMAGE, 0.02), (image, noise)]
    )
    assert data.excluded == clean.mask.sum() - data.mask.sum() == 6


def test_too_many_pixels_are_refused():
    with pytest.raises(ValueError, match="past the limit"):
        Footprint(pl.Imaging(np.zeros((600, 600)), 0.02, PSF, 0.05), 2)


def test_the_scale_comes_from_a_rotated_cd_matrix(tmp_path):
    c, s = np.array([np.cos(0.5), np.sin(0.5)]) * 0.04 / 3600
    cards = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CDELT1": 1, "CDELT2": 1}
    header = fits.Header(cards | {"CD1_1": -c, "CD1_2": s, "CD2_1": s, "CD2_2": c})
    fits.HDUList([fits.PrimaryHDU(), fits.ImageHDU(IMAGE, header)]).writeto(tmp_path / "a.fits")
    data = pl.read_imaging(tmp_path / "a.fits", noise=0.02, psf_fwhm=0.1)
    assert data.pixel_scale == pytest.approx(0.04)
