import numpy as np
import pytest
from astropy import units
from conftest import write_extensions
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import pymc_lensing as pl
from pymc_lensing.data.sky import measure_sky_noise

RADIUS = 0.05 * np.hypot(*(np.indices((200, 200)) - 99.5))
GALAXY = 5 * np.exp(-7.67 * ((RADIUS / 1.4) ** 0.25 - 1))
LIGHT = ndimage.gaussian_filter(GALAXY + 30 * np.exp(-0.5 * ((RADIUS - 1.1) / 0.1) ** 2), 1)
# Each keeps the scatter of large sums, so the right sigma is that of its input.
KERNELS = {
    "white": lambda noise: noise,
    "box": lambda noise: ndimage.uniform_filter(noise, 2),
    "gaussian": lambda noise: ndimage.gaussian_filter(noise, 0.7),
}


def draw_noise(seed=0, kernel="white"):
    return KERNELS[kernel](np.random.default_rng(seed).normal(size=RADIUS.shape))


def read_image(image, noise=None, **options):
    return pl.read_imaging(image, noise, psf_fwhm=0.12, pixel_scale=0.05, **options)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("size", [4, 5, 7, 10])
def test_the_sky_is_measured_on_a_tight_cutout(kernel, size):
    for seed in range(3):
        data = read_image(3e-4 * (LIGHT + 50 + draw_noise(seed, kernel)), size=size)
        assert data.noise[0, 0] == pytest.approx(3e-4, rel=0.15)


def test_padding_and_hot_pixels_are_not_sky():
    image = LIGHT + draw_noise()
    image[:, :120], image[::17, 130::13] = 0, 500
    assert measure_sky_noise(image).effective_sigma == pytest.approx(1, rel=0.05)


@pytest.mark.parametrize("sigma", [1e-3, 0.5, 2.0, 3.0, 40.0])
def test_a_variance_passed_as_sigma_is_refused(sigma):
    with pytest.raises(ValueError, match="set noise_kind to variance"):
        read_image(sigma * (LIGHT + draw_noise()), np.full(LIGHT.shape, sigma**2))


@given(st.floats(-1.5, 1.5), st.sampled_from(list(KERNELS)), st.booleans())
def test_a_true_sigma_map_is_accepted(log_sigma, kernel, is_per_pixel):
    noise = 10**log_sigma * draw_noise(1, kernel)
    sigma = np.full(LIGHT.shape, noise.std() if is_per_pixel else 10**log_sigma)
    np.testing.assert_allclose(read_image(noise, sigma, size=5).noise, sigma[0, 0])


def test_a_stated_sigma_is_believed_and_the_mismatch_is_noted():
    data = read_image(2 * draw_noise(), np.full(LIGHT.shape, 4.0), noise_kind="sigma")
    assert data.noise[0, 0] == 4 and "The sky scatters by 0.5 times the given noise." in data.notes


@pytest.mark.parametrize("unit", [1 / 0.02**2, 1.0, 2400.0 / 4])
def test_the_own_weight_map_shapes_the_noise_and_the_sky_scales_it(unit, tmp_path):
    exposure = np.where(np.arange(200) < 70, 1.0, 4.0) * np.ones((200, 1)) / 4
    sigma = 0.02 / np.sqrt(exposure)
    exposure[:3] = 0
    path = write_extensions(tmp_path / "a.fits", SCI=7 + sigma * draw_noise(), WHT=unit * exposure)
    data = read_image(path)
    assert data.excluded == 600
    np.testing.assert_allclose(
        data.noise[3:], sigma[3:], rtol=1e-9 if unit == 1 / 0.02**2 else 0.03
    )
    assert read_image(path, 0.02).excluded == 600


@pytest.mark.parametrize(
    ("value", "remedy"),
    [(0.5e-4, "to variance"), (2e-4, "to variance"), (2e4, "to weight"), (1200, "to weight if it is an exposure")],
)  # fmt: skip
def test_a_map_that_is_far_from_the_sky_is_refused(value, remedy):
    with pytest.raises(ValueError, match=f"set noise_kind {remedy}"):
        read_image(0.01 * (LIGHT + draw_noise()), np.full(LIGHT.shape, value))


def test_a_stated_kind_or_a_noise_free_image_takes_any_map():
    sigma = np.full(LIGHT.shape, 1200.0)
    assert read_image(0.01 * draw_noise(), sigma, noise_kind="sigma").noise[0, 0] == 1200
    assert read_image(LIGHT, sigma / 1200).noise[0, 0] == 1


@pytest.mark.parametrize(("sigma", "is_noted"), [(1e-4, True), (0.02, False), (0.1, True)])
def test_a_number_that_is_far_from_the_sky_is_noted(sigma, is_noted):
    notes = read_image(0.01 * draw_noise(), sigma).notes
    assert any("times the given noise" in note for note in notes) == is_noted


@pytest.mark.parametrize(
    ("spelling", "unit"),
    [("ELECTRONS/S", "electron/s"), ("e-/s", "electron/s"), ("COUNTS", "ct"), ("MJy/sr", "MJy/sr")],
)
def test_a_noise_quantity_is_converted_to_bunit(spelling, unit, tmp_path):
    path = write_extensions(tmp_path / "a.fits", SCI=(draw_noise(), {"BUNIT": spelling}))
    assert read_image(path, 1.1 * units.Unit(unit)).noise[0, 0] == pytest.approx(1.1)
