import json

import numpy as np
import pymc as pm
import pytest
from astropy.io import fits
from conftest import TRUTH, build_lens_model, simulate_ring
from hypothesis import given
from hypothesis import strategies as st

import pymc_lensing as pl
from pymc_lensing.inference.search import thresholds
from pymc_lensing.inference.search.grids import estimate_peak
from pymc_lensing.inference.search.initial_points import find_light_targets
from pymc_lensing.inference.search.lens import pilot_cache
from pymc_lensing.inference.search.modes import find_modes
from pymc_lensing.inference.search.surrogate import SurrogateModel
from pymc_lensing.models.copying import get_lens_systems
from pymc_lensing.models.pixels.mesh import Mesh
from pymc_lensing.sampling.thread_pool import create_thread_pool


@given(st.floats(-14, -7), st.integers(0, 5))
def test_rounding_does_not_choose_the_triangles(log_change, seed):
    rays = np.random.default_rng(seed).normal(size=(2, 3000))
    mesh = Mesh.build_quadtree(280, 5.0, rays, np.ones(3000))
    scaled = Mesh(mesh.points * (1 + 10**log_change), len(mesh))
    assert set(map(frozenset, mesh.triangles)) == set(map(frozenset, scaled.triangles))


@given(st.floats(-1.7, 1.7), st.floats(0.5, 80))
def test_the_peak_between_scanned_weights_is_found(centre, curvature):
    assert estimate_peak(7 - curvature * (np.linspace(-2, 2, 11) - centre) ** 2) == pytest.approx(7)


def test_the_default_mesh_is_finer_only_for_a_detailed_source():
    centres = np.random.default_rng(0).normal(0, 0.17, (30, 2))

    def compute_clumpy_source(x, y):
        return sum(np.exp(-((x - a) ** 2 + (y - b) ** 2) / (2 * 0.025**2)) for a, b in centres)

    clumpy = pl.simulate(
        pl.SIE("lens", **TRUTH), compute_clumpy_source, shape=(70, 70), pixel_scale=0.06, noise=0.02,
        psf_fwhm=0.1, random_seed=0,
    )  # fmt: skip
    node_counts = []
    for data in (simulate_ring(noise=4e-4), clumpy.annulus(0.6, 1.95)):
        pl.adapt(model := build_lens_model(data, source=lambda: pl.PixelSource("source")))
        node_counts.append(len(get_lens_systems(model)[0].get_grids()[0].mesh))
    assert node_counts[0] <= 280 and node_counts[1] > 430


def test_a_start_that_alone_passes_the_cut_is_refined(monkeypatch):
    with pm.Model() as model:
        pl.LensedImage(
            "image", pl.SIE("lens"), pl.PixelSource("source", nodes=100), simulate_ring()
        )
    [system] = get_lens_systems(model)
    with create_thread_pool(1) as pool:
        surrogate = SurrogateModel(model, system.lens, system.bands[0], pool, 250)
        surrogate.light_shape = np.array([TRUTH[key] for key in ("x", "y", "e1", "e2")])
        limit = 10 * thresholds.MAX_REGULAR_DEFICIT
        monkeypatch.setattr(
            surrogate, "compute_log_evidence_ratio", lambda mode: limit * (mode.logp == -np.inf)
        )
        [mode], _ = find_modes(surrogate, 3, find_light_targets(surrogate)[:1])
    assert np.exp(mode.point[0]) == pytest.approx(1.3, abs=0.02)


def test_a_result_holds_the_log_of_the_search(fitted):
    steps = json.loads(fitted[1]["lensing/image0/lens"].attrs["search_log"])
    assert len(steps[0]["scores"]) > 40 and len(steps[-1]["retained_scores"]) == 1
    assert all(set(step["retained_scores"]) <= set(step["scores"]) for step in steps)


@given(st.floats(-12, 12))
def test_standardised_data_do_not_depend_on_the_flux_unit(log_factor):
    data, factor = simulate_ring(), 10**log_factor
    noise = data.noise * np.random.default_rng(0).uniform(0.8, 1.3, data.noise.shape)
    expected, actual = (
        pl.Imaging(scale * data.image, scale * noise, data.psf, 0.12).standardise()
        for scale in (1, factor)
    )
    np.testing.assert_array_equal(actual.image, expected.image)
    np.testing.assert_array_equal(actual.noise, expected.noise)
    assert abs((actual.image * np.median(noise) - data.image) / noise).max() < 0.07


@pytest.mark.slow
def test_a_real_lens_gets_the_same_grid_in_other_flux_units(real_data):
    directory, grids = real_data / "slacs/J0252+0039", []
    image, noise, psf = (
        fits.getdata(directory / f"{key}.fits") for key in ("image", "noise", "psf")
    )
    for factor in (1, 3.7):
        pilot_cache.clear()
        data = pl.auto_mask(pl.read_imaging(factor * image, factor * noise, psf, pixel_scale=0.05))
        with pm.Model() as model:
            pl.LensedImage(
                "image", pl.SIE("lens"), pl.PixelSource("source"), data, pl.MultiGaussian("light")
            )
        pl.adapt(model)
        grids += get_lens_systems(model)[0].get_grids()
    np.testing.assert_array_equal(grids[0].mesh.points, grids[1].mesh.points)
    np.testing.assert_allclose(
        3.7 * grids[0].brightness_prior, grids[1].brightness_prior, rtol=1e-6
    )
