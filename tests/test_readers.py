"""Each way of saving the same data gives the same likelihood, or an error that names the cause."""

import tracemalloc

import numpy as np
import pymc as pm
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from conftest import TRUTH, build_sky_header, simulate_ring

import pymc_lensing as pl

IMAGE = np.round(simulate_ring().image * 1e6)  # whole numbers, which every format holds exactly
NOISE, PSF, MASK = np.full(IMAGE.shape, 80.0), simulate_ring().psf, simulate_ring().mask


def log_likelihood(data):
    with pm.Model() as model:
        source = pl.Sersic("source", 900.0, 0.15, 1, 0, 0, 0.1, 0)
        image = pl.LensedImage(
            "image", pl.SIE("lens", **TRUTH), source, data, noise_base=0, noise_tau=0
        )
    return model.logp(image).eval(mode="FAST_COMPILE")


def extensions(path, **planes):
    images = [fits.ImageHDU(plane, build_sky_header(0.12), name) for name, plane in planes.items()]
    fits.HDUList([fits.PrimaryHDU(), *images]).writeto(path)
    return path


def text(path, separator, head=""):
    path.write_text(
        head + "\r\n".join(separator.join(f"{v:g}" for v in row) for row in IMAGE) + "\r\n\r\n"
    )
    return path


def saved(path, array):
    np.save(path, array) if path.suffix == ".npy" else fits.writeto(path, array)
    return path


WAYS = {
    "gzip": lambda d: {"path": saved(d / "a.fits.gz", IMAGE)},
    "integers": lambda d: {"path": saved(d / "a.FITS", IMAGE.astype(">i2"))},
    "float32 in a cube": lambda d: {"path": saved(d / "a.fits", IMAGE[None].astype("f4"))},
    "npy": lambda d: {"path": saved(d / "a.npy", IMAGE)},
    "text": lambda d: {"path": text(d / "a.txt", "\t")},
    "csv with a title": lambda d: {"path": text(d / "a.csv", ";", "\ufeffRing, 600 s\r\n\r\n")},
    "error extension": lambda d: {"path": extensions(d / "a.fits", SCI=IMAGE, ERR=NOISE), "noise": None, "pixel_scale": None},
    "numbered extension": lambda d: {"path": f"{extensions(d / 'a.fits', A=-IMAGE, B=IMAGE)}[2]"},
    "many bands": lambda d: {
        "path": f"{extensions(d / 'a.fits', NIR_Y_FLUX=-IMAGE, NIR_Y_RMS=2 * NOISE, VIS_FLUX=IMAGE, VIS_PSF=PSF, VIS_RMS=NOISE)}[vis]",
        "noise": None, "psf": None,
    },
    "number": lambda d: {"noise": 80},
    "variance": lambda d: {"noise": saved(d / "v.fits", NOISE**2), "noise_kind": "variance"},
    "weight": lambda d: {"noise": NOISE**-2 * MASK, "noise_kind": "weight", "mask": None},
    "flagged sigma": lambda d: {"noise": np.where(MASK, NOISE, 1e8), "mask": None},
    "nan": lambda d: {"path": np.where(MASK, IMAGE, np.nan), "mask": None},
    "exclusion mask": lambda d: {"mask": saved(d / "m.fits", (~MASK).astype("u1")), "mask_means": "exclude"},
    "fwhm": lambda d: {"psf": None, "psf_fwhm": 0.25},
    "padded faint psf": lambda d: {"psf": 1e-11 * np.pad(PSF, [(3, 0), (26, 27)])},
}  # fmt: skip
CLEAN = {"path": IMAGE, "noise": NOISE, "psf": PSF, "pixel_scale": 0.12, "mask": MASK}


@pytest.mark.parametrize("way", WAYS)
def test_another_way_of_saving_gives_the_same_likelihood(way, tmp_path):
    expected = log_likelihood(pl.Imaging(IMAGE, NOISE, PSF, 0.12, mask=MASK))
    assert log_likelihood(pl.read_imaging(**CLEAN | WAYS[way](tmp_path))) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda d: {"noise": None, "noise_kind": "variance"}, "no noise is given"),
        (lambda d: {"mask": None, "mask_means": "use"}, "no mask is given"),
        (lambda d: {"psf": None, "psf_fwhm": 0.3, "psf_oversample": 4}, "not psf_fwhm"),
        (lambda d: {"noise": NOISE**2}, "set noise_kind to variance"),
        (lambda d: {"noise": NOISE**-2}, "set noise_kind to weight"),
        (lambda d: {"mask": ~MASK}, "mask leaves out the arcs"),
        (
            lambda d: {"path": extensions(d / "a.fits", A_FLUX=IMAGE, B_FLUX=-IMAGE)},
            r"\[1\] A_FLUX, \[2\] B_FLUX",
        ),
        (lambda d: {"path": text(d / "a.fits", " ")}, "image: cannot read"),
        (lambda d: {"path": text(d / "a.csv", ",5;")}, "decimal"),
        (lambda d: {"path": np.broadcast_to(0.0, (9000, 9000))}, "position and size"),
        (lambda d: {"position": (177, 59.5), "size": 3}, "needs an image with a WCS"),
        (lambda d: {"psf_fwhm": 0.2}, "one of psf and psf_fwhm"),
    ],
)
def test_a_mistake_is_named(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        pl.read_imaging(**CLEAN | changes(tmp_path))


def test_a_cutout_does_not_load_the_mosaic(tmp_path):
    mosaic = np.zeros((3000, 3000), "f4")
    mosaic[2000:2034, 100:138] = IMAGE
    fits.writeto(tmp_path / "a.fits", mosaic, build_sky_header(0.12, pixel=(119.5, 2017.5)))
    tracemalloc.start()
    data = pl.read_imaging(tmp_path / "a.fits", 80, PSF, position=(177.0, 59.5), size=34 * 0.12)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(data.image, IMAGE[:, 2:-2])
    assert peak < mosaic.nbytes / 10
    with pytest.raises(ValueError, match="outside the image"):
        pl.read_imaging(tmp_path / "a.fits", 80, PSF, position=(178.0, 59.5), size=3)


@pytest.mark.parametrize(("turn", "mirrored"), [(0, False), (35, False), (200, True)])
def test_bands_are_aligned_by_their_wcs(turn, mirrored):
    headers = build_sky_header(0.12), build_sky_header(0.2, turn, mirrored, pixel=(18.0, 16.3))
    first, second = (pl.Imaging(IMAGE, 80, PSF, wcs=WCS(header)) for header in headers)
    sky = second.wcs.pixel_to_world(5, 28)
    expected = first.to_arcsec(*first.wcs.world_to_pixel(sky))
    np.testing.assert_allclose(second.aligned_to(first).to_arcsec(5, 28), expected, atol=1e-5)


def test_an_exposure_time_adds_photon_noise():
    image = np.random.default_rng(0).normal(0, 0.01, (80, 80))
    image[30:50, 30:50] += 4.0
    noise = pl.read_imaging(image, 0.01, PSF, pixel_scale=0.1, exposure_time=400).noise
    np.testing.assert_allclose(noise[[40, 5], [40, 5]], [np.hypot(0.01, 0.1), 0.01], rtol=0.06)


def test_a_damaged_first_row_is_not_taken_for_a_title(tmp_path):
    rows = [" ".join(["1.5"] * 9)] * 9
    (tmp_path / "image.txt").write_text("\n".join([rows[0].replace("1.5", "n/a", 1), *rows]))
    with pytest.raises(ValueError, match="n/a"):
        pl.read_imaging(tmp_path / "image.txt", 1.0, [[1]], pixel_scale=0.1)
