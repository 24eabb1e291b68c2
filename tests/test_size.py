"""Cost follows the fitted pixels, and not the file."""

import tracemalloc

import numpy as np
import pytest
from astropy.wcs import WCS
from conftest import build_lens_model, build_sky_header, simulate_ring

import pymc_lensing as pl


@pytest.mark.slow
def test_the_largest_group_is_masked_in_bounded_memory():
    rng = np.random.default_rng(0)
    data = pl.read_imaging(rng.normal(size=(200, 200)), 1.0, psf_fwhm=0.2, pixel_scale=0.1)
    tracemalloc.start()
    masked = pl.auto_mask(data, members=np.vstack([[0, 0], rng.uniform(-9, 9, (199, 2))]))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 5e8 and masked.mask.any()


def test_a_result_stores_only_the_region_of_the_lens(fitted):
    small, image = simulate_ring(), np.random.default_rng(0).normal(0, 8e-5, (900, 1000))
    image[433:467, 481:519] = small.image
    data = pl.Imaging(image, 8e-5, small.psf, wcs=WCS(build_sky_header(0.12))).annulus(0.6, 1.95)
    idata = pl.sample(build_lens_model(data), random_seed=1, progressbar=False)
    assert idata.nbytes < 1.5 * fitted[1].nbytes
    assert pl.log_evidence(idata)[0] == pytest.approx(pl.log_evidence(fitted[1])[0], abs=2)
    np.testing.assert_array_equal(pl.lens_subtracted(idata), np.where(data.mask, image, np.nan))
    stored = pl.to_fits(idata)["DATA"]
    corner = WCS(stored.header).pixel_to_world(0, 0)
    column, row = np.round(data.wcs.world_to_pixel(corner)).astype(int)
    assert stored.data[0, 0] == image[row, column]
