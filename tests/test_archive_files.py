"""Files laid out as surveys give them."""

import gzip
import tracemalloc

import numpy as np
import pytest
from astropy.io import fits
from astropy.nddata import CCDData, VarianceUncertainty
from astropy.wcs import WCS
from conftest import build_sky_header, render_gaussian, write_extensions
from hypothesis import given
from hypothesis import strategies as st

import pymc_lensing as pl

CUBE = np.random.default_rng(0).normal(size=(3, 60, 60))
IMAGE, ONES = CUBE[0], np.ones((60, 60))
RING = 20 * np.exp(-0.5 * ((np.hypot(*(np.indices((60, 60)) - 29.5)) - 10) / 1.5) ** 2)


def read_image(path, noise=None, **options):
    return pl.read_imaging(path, noise, **{"psf_fwhm": 0.4, "pixel_scale": 0.17} | options)


def test_a_chip_is_chosen_by_name_and_version(tmp_path):
    planes = [("SCI", CUBE[0], 1), ("ERR", ONES, 1), ("SCI", 2 * CUBE[1], 2), ("ERR", 2 * ONES, 2)]
    hdus = [fits.ImageHDU(pixels, name=name, ver=version) for name, pixels, version in planes]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(tmp_path / "a.fits")
    data = read_image(tmp_path / "a.fits[sci, 2]")
    np.testing.assert_array_equal([data.image, data.noise], [2 * CUBE[1], 2 * ONES])


@pytest.mark.parametrize(
    "name", ["named.fits[r]", "plain.fits[1]", "cube.npy[1]", "inner.fits[SCI][1]"]
)
def test_a_band_of_a_cube_takes_its_own_noise_and_psf(name, tmp_path):
    sigmas = np.array([1.0, 2, 3])[:, None, None] * ONES
    fits.writeto(
        tmp_path / "named.fits",
        CUBE * sigmas,
        fits.Header({"BAND0": "g", "BAND1": "r", "BAND2": "z"}),
    )
    fits.writeto(tmp_path / "plain.fits", CUBE * sigmas)
    write_extensions(tmp_path / "inner.fits", SCI=CUBE * sigmas)
    np.save(tmp_path / "cube.npy", CUBE * sigmas)
    fits.writeto(tmp_path / "noise.fits", sigmas)
    fits.writeto(
        tmp_path / "psf.fits", np.array([render_gaussian(21, (10, 10), s) for s in (1, 1.5, 2)])
    )
    data = read_image(
        tmp_path / name, tmp_path / "noise.fits", psf=tmp_path / "psf.fits", psf_fwhm=None
    )
    np.testing.assert_array_equal([data.image, data.noise], [2 * CUBE[1], 2 * ONES])
    assert data.psf.max() == pytest.approx(1 / (2 * np.pi * 1.5**2), rel=1e-4)
    with pytest.raises(ValueError, match=r"choose a plane, as in .*\[[g0]\]"):
        read_image(tmp_path / name.partition("[")[0])


@pytest.mark.parametrize(
    ("names", "argument"),
    [("SCI CTX", "noise"), ("SCI SEGMAP", "noise"), ("SCI", "noise"), ("SCI DQ", "psf"), ("WHT", "image"), ("F814W ERR", "image")],
)  # fmt: skip
def test_no_extension_gets_a_role_by_being_left_over(names, argument, tmp_path):
    path = write_extensions(
        tmp_path / "a.fits", **dict(zip(names.split(), abs(CUBE), strict=False))
    )
    options = {"psf": {"psf": path, "psf_fwhm": None}, "noise": {"noise": path}, "image": {}}
    with pytest.raises(ValueError, match=f"^{argument}: a.fits"):
        read_image(path, **options[argument])


def test_the_kind_of_a_noise_file_comes_from_its_extension(tmp_path):
    path = write_extensions(tmp_path / "a.fits", VAR=1.21 * ONES)
    np.testing.assert_allclose(read_image(1.1 * IMAGE, path).noise, 1.1)


def test_only_bad_pixel_bits_exclude(tmp_path):
    is_bad = np.zeros((60, 60), bool)
    is_bad[28:31, 38:41] = True
    layouts = {
        "hsc": {
            "MASK": (
                np.int32(32 * (RING > 1) + 2 * is_bad),
                {"MP_SAT": 1, "HIERARCH MP_DETECTED": 5},
            )
        },
        "hst": {"DQ": np.int16(256 * is_bad)},
        "jwst": {"DQ": (np.uint32(4 * (RING > 1) + is_bad), {"TELESCOP": "JWST"})},
    }
    for name, planes in layouts.items():
        path = write_extensions(tmp_path / f"{name}.fits", SCI=RING + IMAGE, **planes)
        for options in ({}, {"mask": path}, {"mask": path, "mask_means": "exclude"}):
            np.testing.assert_array_equal(read_image(path, 1.0, **options).mask, ~is_bad)
    uncertainty = VarianceUncertainty(1.21 * ONES)
    CCDData(RING + 1.1 * IMAGE, uncertainty, is_bad, unit="adu").write(tmp_path / "ccd.fits")
    data = read_image(tmp_path / "ccd.fits")
    np.testing.assert_allclose([data.mask, data.noise], [~is_bad, 1.1 * ONES])


def test_an_own_mask_that_marks_the_arcs_is_not_taken_for_bad_pixels(tmp_path):
    path = write_extensions(tmp_path / "a.fits", SCI=RING + IMAGE, MASK=np.uint8(RING > 0.1))
    assert read_image(path, 1.0).mask.all()
    np.testing.assert_array_equal(read_image(path, 1.0, mask=path).mask, RING > 0.1)


@pytest.mark.parametrize("frame", ["image", "physical", "fk5"])
def test_ds9_regions_mask_a_cutout(frame, tmp_path):
    header = build_sky_header(0.17)
    header.update(LTV1=-100, LTV2=-200)
    fits.writeto(tmp_path / "a.fits", IMAGE, header)
    sky = WCS(header).pixel_to_world(20, 30).fk5
    shapes = {
        "image": "circle(21,31,5.5)\n-circle(21,31,1.2)\ncircle(900,900,3)\npoint(9,9)",
        "physical": "Ellipse(121,231,5.5,-5.5,-20)\n-circle(121,231,1.2)\nbox(130.5,230,0,0.0,0)",
        "fk5": f'circle({sky.ra.deg},{sky.dec.deg},0.935")\n-circle({sky.ra.deg},{sky.dec.deg},0.2")',
    }
    (tmp_path / "a.reg").write_text(f"# Region file format: DS9\n{frame}\n{shapes[frame]}\n")
    data = read_image(
        tmp_path / "a.fits", 1.0, size=6.8, mask=tmp_path / "a.reg", mask_means="exclude"
    )
    distance = np.hypot(*(np.indices((40, 40)) - np.reshape([20, 10], (2, 1, 1))))
    np.testing.assert_array_equal(data.mask, (distance > 5.5) | (distance < 1.2))


def test_a_region_that_cannot_be_read_is_not_skipped(tmp_path):
    (tmp_path / "a.reg").write_text("image\ncircle(9,9,3)\npanda(30,30,0,360,4,5,10,1)\n")
    with pytest.raises(ValueError, match="a.reg.*panda"):
        read_image(IMAGE, 1.0, mask=tmp_path / "a.reg", mask_means="exclude")


@given(
    st.floats(0, 0.94),
    st.sampled_from(["truncate", "truncate gzip", "corrupt gzip"]),
)
def test_a_damaged_file_is_named(tmp_path_factory, fraction, damage):
    path = tmp_path_factory.mktemp("damaged") / "a.fits"
    hdus = [fits.PrimaryHDU(), fits.ImageHDU(IMAGE, name="SCI"), fits.ImageHDU(ONES, name="ERR")]
    fits.HDUList(hdus).writeto(path, checksum=True)
    content = gzip.compress(path.read_bytes()) if "gzip" in damage else path.read_bytes()
    index = 21 + int(fraction * len(content))
    path.write_bytes(
        content[:index] + (b"\xff" * 9 + content[index + 9 :] if "corrupt" in damage else b"")
    )
    with pytest.raises(ValueError, match=r"a\.fits"):
        read_image(path)


@pytest.mark.parametrize("argument", ["path", "psf", "noise", "mask"])
def test_a_mosaic_is_refused_from_its_header(argument, tmp_path):
    header = fits.PrimaryHDU(np.zeros((2, 2), "f4")).header
    header["NAXIS1"] = header["NAXIS2"] = 7200
    with open(tmp_path / "a.fits", "wb") as file:
        file.write(header.tostring().encode())
        file.truncate(2880 + 4 * 7200**2)
    options = {"path": IMAGE, "noise": 1.0, "psf": [[1.0]], "pixel_scale": 0.1}
    tracemalloc.start()
    with pytest.raises(ValueError, match="past the limit|has shape"):
        pl.read_imaging(**options | {argument: tmp_path / "a.fits"})
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2e7


def test_the_real_archive_files_are_read(real_data):
    directory = real_data / "archive-files"
    cases = {
        ("hsc-cube.fits[2]", "hsc-psf-cube.fits"): (0.168, "hsc-psf-cube.fits[2]"),
        ("legacy-cutout.fits[z]", "legacy-psf.fits"): (0.262, "legacy-psf.fits[2]"),
        ("legacy-cutout.fits[r]", "decam-psfex.psf"): (0.262, "PSFEx"),
        ("hsc-cube.fits[0]", "jwst-star.fits"): (0.168, '0.03123" by its WCS'),
    }
    for (image, psf), (scale, note) in cases.items():
        mask = {"mask": directory / "ellipses.reg", "mask_means": "exclude"}
        data = pl.read_imaging(directory / image, psf=directory / psf, **mask)
        assert data.pixel_scale == pytest.approx(scale, rel=1e-3)
        assert note in " ".join(data.notes) and "of the 676 regions" in " ".join(data.notes)


IS_BAD = np.zeros((60, 60), bool)
IS_BAD[3:6, 40:43] = True
CHIP = [2 * IMAGE, 4 * ONES, np.int16(IS_BAD)]
OTHER_CHIP = [CUBE[1], ONES, np.int16(IS_BAD.T)]


def write_hdus(path, arrays, headers):
    hdus = map(fits.ImageHDU, arrays, map(fits.Header, headers), strict=True)
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(path)


@pytest.mark.parametrize(
    ("build_header", "selector"),
    [
        (lambda role, band: {"EXTNAME": f"{band}.E.{role}"}, "[B.E.SCI]"),
        (lambda role, band: {"EXTNAME": f"{role}_{band}"}, "[SCI_B]"),
        (lambda role, band: {"EXTNAME": f"{role}_{band}"}, "[b]"),
        (lambda role, band: {"EXTNAME": role, "EXTVER": band}, "[SCI,B]"),
        (lambda role, band: {"EXTNAME": band, "EXTVER": role}, "[B,SCI]"),
        (lambda role, band: {"EXTNAME": role}, "[4]"),
        (lambda role, band: {"EXTNAME": role}, "[SCI,2]"),
        (lambda role, band: {"EXTTYPE": {"SCI": "IMAGE", "VAR": "VARIANCE", "DQ": "MASK"}[role]}, "[4]"),
    ],
)  # fmt: skip
def test_an_image_takes_its_own_planes_however_they_are_named(build_header, selector, tmp_path):
    headers = [build_header(role, band) for band in "AB" for role in ("SCI", "VAR", "DQ")]
    write_hdus(tmp_path / "a.fits", [*OTHER_CHIP, RING + CHIP[0], *CHIP[1:]], headers)
    data = read_image(tmp_path / f"a.fits{selector}")
    np.testing.assert_array_equal(
        [data.image, data.noise, data.mask], [RING + 2 * IMAGE, 2 * ONES, ~IS_BAD]
    )
    assert not any("not used" in note for note in data.notes)


def test_components_of_the_variance_are_not_the_noise_and_are_named(tmp_path):
    planes = {"SCI": IMAGE, "VAR_POISSON": ONES / 2, "VAR_RNOISE": ONES / 2, "SCI_BKG": ONES}
    data = read_image(write_extensions(tmp_path / "a.fits", **planes))
    assert not data.noise_is_given
    assert data.notes[-1] == (
        "These planes were not used: a.fits[VAR_POISSON], a.fits[VAR_RNOISE], a.fits[SCI_BKG]."
    )


def test_a_ccddata_keeps_its_uncertainty_mask_and_wcs():
    wcs, uncertainty = WCS(build_sky_header(0.2)), VarianceUncertainty(4 * ONES)
    ccd = CCDData(2 * IMAGE, uncertainty, IS_BAD, wcs=wcs, unit="adu", meta={"EXTVER": 2})
    data = read_image(ccd, pixel_scale=None)
    np.testing.assert_array_equal([data.noise, data.mask], [2 * ONES, ~IS_BAD])
    assert data.pixel_scale == pytest.approx(0.2)


def test_a_datasum_mismatch_is_noted_unless_the_hdu_is_compressed(tmp_path):
    fits.writeto(tmp_path / "parent.fits", np.int32(100 * IMAGE), checksum=True)
    pixels, header = fits.getdata(tmp_path / "parent.fits", header=True)
    fits.writeto(tmp_path / "cutout.fits", pixels[:50], header)
    fits.CompImageHDU(pixels, header).writeto(tmp_path / "parent.fits.fz")
    for name in ("parent.fits", "cutout.fits", "parent.fits.fz"):
        data = read_image(tmp_path / name)
        np.testing.assert_array_equal(data.image[:50], pixels[:50])
        assert any("DATASUM" in note for note in data.notes) == (name == "cutout.fits")


@pytest.mark.parametrize("encode", [bytes, gzip.compress])
def test_stray_bytes_are_told_from_a_truncated_header(encode, tmp_path):
    path = write_extensions(tmp_path / "a.fits", SCI=IMAGE, ERR=ONES)
    content = path.read_bytes()
    for surplus in (b"\n", b"<html>done</html>", bytes(5000)):
        path.write_bytes(encode(content + surplus))
        np.testing.assert_array_equal(read_image(path).noise, ONES)
    for byte_count in (3, 400, 2879):
        path.write_bytes(encode(content[: content.rindex(b"XTENSION") + byte_count]))
        with pytest.raises(ValueError, match=r"cannot read a\.fits"):
            read_image(path)


@pytest.mark.parametrize("meaning", ["use", "exclude"])
def test_nan_in_a_mask_is_never_used(meaning):
    mask = np.where(IS_BAD, np.nan, float(meaning == "use"))
    np.testing.assert_array_equal(read_image(IMAGE, mask=mask, mask_means=meaning).mask, ~IS_BAD)


@pytest.mark.parametrize(
    "text", ["box(42,5,3,3)", "# an image\nbox(42,5,3,3,0)", "image;box(42,5,3,3)"]
)
def test_ds9_regions_need_no_frame_and_no_angle(text, tmp_path):
    (tmp_path / "a.reg").write_text(text)
    data = read_image(IMAGE, mask=tmp_path / "a.reg", mask_means="exclude")
    np.testing.assert_array_equal(data.mask, ~IS_BAD)
