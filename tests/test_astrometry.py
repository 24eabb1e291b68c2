import numpy as np
import pymc as pm
import pytest
from astropy import units
from astropy.io import fits
from astropy.table import QTable
from astropy.wcs import WCS
from hypothesis import given
from hypothesis import strategies as st

import pymc_lensing as pl
from pymc_lensing.data.validation import convert_quantity

IMAGE = np.random.default_rng(0).normal(size=(60, 60))
TAN = {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 40.0, "CRVAL2": 66.0}
SCALE = {"CD1_1": -0.06 / 3600, "CD2_2": 0.06 / 3600}


def read_with_header(directory, cards, image=IMAGE, **options):
    fits.writeto(directory / "a.fits", image, fits.Header(cards), overwrite=True)
    return pl.read_imaging(directory / "a.fits", 1.0, [[1.0]], **options)


@pytest.mark.parametrize("cards", [{}, {"CDELT1": 1.0, "CDELT2": 1.0}, {"PC1_1": -1.0}])
def test_a_wcs_with_no_scale_gives_none(cards, tmp_path):
    with pytest.raises(ValueError, match="pixel_scale is needed"):
        read_with_header(tmp_path, TAN | cards)
    with pytest.raises(ValueError, match="pixel_scale is needed"):
        pl.Imaging(IMAGE, 1.0, [[1.0]], wcs=WCS(fits.Header(TAN | cards)))
    assert read_with_header(tmp_path, TAN | cards, pixel_scale=0.1).wcs is None


@given(st.floats(84, 96), st.floats(0.98, 1.02), st.sampled_from([None, 0.06]))
def test_a_circle_on_the_sky_is_a_circle_or_is_refused(angle, stretch, pixel_scale):
    wcs, radians = WCS(fits.Header(TAN)), np.radians(angle)
    wcs.wcs.cd = 0.06 / 3600 * np.array([[-stretch, np.cos(radians)], [0, np.sin(radians)]])
    try:
        data = pl.Imaging(IMAGE, 1.0, [[1.0]], pixel_scale, wcs=wcs)
    except ValueError as error:
        assert "skewed" in str(error) and (abs(angle - 90) > 0.3 or abs(stretch - 1) > 0.005)
        return
    circle = wcs.pixel_to_world(29.5, 29.5).directional_offset_by(
        np.arange(7) * units.rad, 1 * units.arcsec
    )
    radii = np.hypot(*data.to_arcsec(*wcs.world_to_pixel(circle)))
    assert radii.max() / radii.min() < 1.0004


@pytest.mark.parametrize(
    "terms",
    [
        {"A_ORDER": 2, "B_ORDER": 2, "A_1_1": 2e-4, "B_0_2": 3e-4},
        {"PV1_1": 1.0, "PV2_1": 1.0, "PV1_4": 9.0, "PV1_5": 9.0, "PV2_4": 9.0},
    ],
)
def test_distortion_that_ctype_does_not_state_is_ignored(terms, tmp_path):
    image = np.zeros((400, 400))
    image[350, 340] = 1
    position = WCS(fits.Header(TAN | SCALE)).pixel_to_world(340, 350)
    data = read_with_header(tmp_path, TAN | SCALE | terms, image, position=position, size=21 * 0.06)
    assert data.image[10, 10] == 1
    assert any("Distortion terms were ignored" in note for note in data.notes)


def test_the_scale_is_that_at_the_lens(tmp_path):
    """u + a u^2 has the derivative 1 + 2 a u, here 1.06 along both axes."""
    cards = (
        TAN | SCALE | {"CTYPE1": "RA---TAN-SIP", "CTYPE2": "DEC--TAN-SIP", "CRPIX1": 1, "CRPIX2": 1}
    )
    cards |= {"A_ORDER": 2, "B_ORDER": 2, "A_2_0": 1e-4, "B_0_2": 1e-4}
    position = WCS(fits.Header(cards)).pixel_to_world(300, 300)
    data = read_with_header(tmp_path, cards, np.ones((400, 400)), position=position, size=2)
    assert data.pixel_scale == pytest.approx(0.06 * 1.06, rel=1e-4)


@pytest.mark.parametrize(
    "axes", [("RA---TAN", "DEC--TAN"), ("DEC--TAN", "RA---TAN"), ("GLON-TAN", "GLAT-TAN")]
)
def test_north_is_that_at_the_lens(axes):
    cards = SCALE | {"CTYPE1": axes[0], "CTYPE2": axes[1], "CRVAL1": 66.0, "CRVAL2": 66.0}
    wcs = WCS(fits.Header(cards | {"CRPIX1": 40_000, "CRPIX2": 30_000}))
    east, north = pl.Imaging(IMAGE, 1.0, [[1.0]], wcs=wcs).compute_east_north() @ [3, 4]
    expected = wcs.pixel_to_world(29.5, 29.5).icrs.position_angle(
        wcs.pixel_to_world(32.5, 33.5).icrs
    )
    assert np.arctan2(east, north) % (2 * np.pi) == pytest.approx(expected.rad, abs=3e-4)


@pytest.mark.parametrize("size", [None, 2.4])
def test_a_lens_near_the_edge_stays_the_centre(size, tmp_path):
    position = WCS(fits.Header(TAN | SCALE)).pixel_to_world(8, 30)
    data = read_with_header(tmp_path, TAN | SCALE, position=position, size=size)
    assert data.wcs.pixel_to_world(*data.to_pixel(data.centre)).separation(position).arcsec < 1e-6


def test_quantities_are_converted():
    mas, electrons = units.mas, units.electron
    lens = pl.SIE(
        "lens", 1200 * mas, axis_ratio=100 * units.percent, angle=1 * units.rad, x=0 * mas, y=0
    )
    assert lens.parameters["angle"].eval() == pytest.approx(57.29578)
    assert lens.deflection(1 * units.arcmin, 0)[0].eval() == pytest.approx(1.2, abs=1e-6)
    assert pl.Sersic("source", 3, 200 * mas, 1, 0, 0, 0, 0)(0.2, 0) == pytest.approx(3)

    options = {
        "psf_fwhm": 200 * mas,
        "pixel_scale": 60 * mas / units.pixel,
        "size": 0.05 * units.arcmin,
    }
    actual = pl.read_imaging(
        IMAGE * electrons,
        1e-3 * units.Unit(1000 * electrons),
        exposure_time=2 * units.min,
        **options,
    )
    expected = pl.read_imaging(
        IMAGE, 1.0, psf_fwhm=0.2, pixel_scale=0.06, size=3, exposure_time=120
    )
    np.testing.assert_allclose(actual.noise, expected.noise)
    np.testing.assert_allclose(actual.psf, expected.psf, atol=1e-12)
    annulus = actual.annulus(300 * mas, 1 * units.arcsec, [100, 0] * mas)
    np.testing.assert_array_equal(annulus.mask, expected.annulus(0.3, 1, (0.1, 0)).mask)
    np.testing.assert_allclose(
        actual.with_positions([[0, 500], [0, -500]] * mas).positions[0], [0, 0.5]
    )
    with pm.Model():
        group = pl.Group("group", QTable({"x": [0, 1500] * mas, "y": [0, 0] * mas}))
    np.testing.assert_allclose(group.members["x"], [0, 1.5])


@pytest.mark.parametrize(
    "call",
    [
        lambda: pl.SIE("lens", 3 * units.kpc, 0, 0, 0, 0),
        lambda: pl.Shear("shear", 1 * units.deg, 0),
        lambda: pl.Imaging(IMAGE, 1 * units.Jy, [[1.0]], 0.1),
        lambda: pl.read_imaging(IMAGE, 1.0, psf_fwhm=3 * units.pixel, pixel_scale=0.1),
    ],
)
def test_a_unit_that_cannot_be_converted_is_refused(call):
    with pytest.raises(ValueError, match="has the unit"):
        call()


@pytest.mark.parametrize(
    "cards",
    [
        {"CUNIT1": "Degree", "CUNIT2": "DEGREES"},
        {"PC1_1": 1.0, "PC2_2": 1.0},
        {"PC1_1": 1.0, "PC2_2": 1.0, "CDELT1": 1.0, "CDELT2": 1.0},
        {"RADESYS": "J2000"},
        {"RADESYS": "GAPPT"},
        {"RADESYS": "", "EQUINOX": 0},
        {"RADESYS": "", "EPOCH": 2015.5},
        {"RADESYS": "fk5"},
    ],
)
def test_a_nonstandard_card_does_not_lose_the_wcs(cards, tmp_path):
    cards = TAN | SCALE | {"CRPIX1": 20.5, "CRPIX2": 30.5} | cards
    data = read_with_header(tmp_path, cards, position=(40, 66), size=1.2)
    assert data.pixel_scale == pytest.approx(0.06)
    np.testing.assert_array_equal(data.image, IMAGE[20:40, 10:30])


def test_a_magnitude_is_converted():
    for unit in (units.ABmag, units.mag, "mag"):
        assert convert_quantity("magnitude", -22 * units.ABmag, unit) == -22
    with pytest.raises(ValueError, match="size must have a unit that converts to arcsec"):
        convert_quantity("size", -22 * units.ABmag, "arcsec")
