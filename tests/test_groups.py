import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from conftest import SHORT_CHAINS, clumps
from scipy import special, stats

import pymc_lensing as pl
from pymc_lensing.data.masking import _measure_ring
from pymc_lensing.results.geometry import build_square_grid, integrate_critical_curve
from pymc_lensing.sampling.parameter_vector import ParameterVector
from pymc_lensing.tensors import evaluate_fixed

MEMBERS = pd.DataFrame(
    {
        "x": [0.02, 1.9, -0.9],
        "y": [-0.03, -0.7, 0.4],
        "axis_ratio": [0.8, 0.9, 0.7],
        "angle": [20, 0, 100],
    }
)
RADII = [1.1, 0.25, 0.12]
POINTS = np.random.default_rng(0).normal(size=(2, 50))


def alpha(lens):
    return np.array([evaluate_fixed(part) for part in lens.deflection(*POINTS)])


def separate(family=pl.SIE, **more):
    parts = [family(f"m{i}", RADII[i], **row, **more) for i, row in MEMBERS.iterrows()]
    return sum(parts[1:], parts[0])


def test_a_group_deflects_as_its_members_do():
    e = (1 - MEMBERS.axis_ratio) / (1 + MEMBERS.axis_ratio) * np.exp(2j * np.radians(MEMBERS.angle))
    given = {"x": MEMBERS.x, "y": MEMBERS.y, "e1": np.real(e), "e2": np.imag(e)}
    group = pl.Group("group", MEMBERS, pl.NIE, einstein_radius=RADII, core=0.1, **given)
    shear = pl.Shear("shear", 0.03, 0.01)
    np.testing.assert_allclose(alpha(group + shear), alpha(separate(pl.NIE, core=0.1) + shear))


def test_the_radii_are_log_uniform_with_the_primary_largest():
    with pm.Model() as model:
        group = pl.Group("group", MEMBERS, x=MEMBERS.x, y=MEMBERS.y, e1=0, e2=0)
        group.bind(data := pl.Imaging(np.zeros((21, 21)), 1.0, [[1]], 0.1))
    ours = pm.draw(model["group::einstein_radius"], 3000, random_seed=0, mode="FAST_COMPILE")
    theirs = stats.loguniform(0.005 * data.radius, 1.2 * data.radius).rvs(
        (9000, 3), np.random.default_rng(0)
    )
    theirs = theirs[theirs.argmax(axis=1) == 0]
    assert (ours.argmax(axis=1) == 0).all()
    assert stats.ks_2samp(ours, theirs).pvalue.min() > 1e-3
    idata = pl.sample(model, draws=200, random_seed=0, progressbar=False)
    assert pl.log_evidence(idata)[0] == pytest.approx(0, abs=0.1)  # the prior is normalised
    sampled = np.log(idata["posterior"]["group::einstein_radius"]).mean(("chain", "draw"))
    np.testing.assert_allclose(sampled, np.log(theirs).mean(axis=0), atol=0.15)


def test_the_mass_inside_an_sie_critical_curve_is_its_einstein_mass():
    axis, lens = np.linspace(-3, 3, 240), pl.SIE("lens", 1.4, 0.2, -0.1, 0.1, 0.3)
    rays = evaluate_fixed(lens.trace_rays(pm.math.constant(build_square_grid(axis, axis))))
    np.testing.assert_allclose(
        integrate_critical_curve(axis, axis, rays), [1.4, np.pi * 1.4**2], rtol=2e-3
    )


def test_a_group_is_fitted_with_its_members_light():
    grid = {"shape": (46, 46), "pixel_scale": 0.12, "psf_fwhm": 0.25}
    arcs = pl.simulate(
        separate(), lambda x, y: clumps(x - 0.1, y + 0.05), noise=8e-5, random_seed=0, **grid
    )
    glows = [
        pl.Sersic(f"m{i}", 8e-4, 0.4 * RADII[i] ** 0.5, 2, **row) for i, row in MEMBERS.iterrows()
    ]
    light = pl.simulate(pl.Shear("none", 0, 0), sum(glows[1:], glows[0]), noise=1e-12, **grid)
    data = pl.auto_mask(arcs.with_image(arcs.image + light.image), members=MEMBERS)
    with pm.Model():
        lens = pl.Group("group", MEMBERS, position_sd=1e-3, shape_sd=2e-3)
        source = pl.PixelSource("source", nodes=120)
        pl.LensedImage("image", lens, source, data, pl.MultiGaussian("light"))
        idata = pl.sample(random_seed=0, draws=100, second_prior=False, progressbar=False)
    table, summary = pl.members(idata, (0.44, 2.379)), pl.quantities(idata, (0.44, 2.379))["mean"]
    assert (abs(table["einstein_radius"] - RADII) < 3.5 * table["einstein_radius_sd"]).all()
    assert table["einstein_radius_sd"].max() < 0.1
    assert table["einstein_mass"][0] == pytest.approx(summary["einstein_mass"])
    assert summary["critical_mass"] > summary["einstein_mass"]
    assert np.nanstd(pl.lens_subtracted(idata) - arcs.image) < 8e-5
    assert np.median(abs(alpha(pl.fitted_lens(idata)) - alpha(separate()))) < 0.05
    assert pl.problems(idata) == []
    pl.plot_fit(idata).canvas.draw()
    plt.close("all")


KNOWN_SOURCE = (1.0, 0.2, 1.0, 0.1, 0.0, 0.1, 0.05)


def clumpy_model(data, clumps):
    with pm.Model() as model:
        lens = pl.SIE("lens", pm.Uniform("radius", 0.8, 1.4), 0.05, 0, 0, 0) + clumps()
        pl.LensedImage(
            "image", lens, pl.Sersic("source", *KNOWN_SOURCE), data, noise_base=0, noise_tau=0
        )
    return model


def clumpy_image(radius):
    lens = pl.SIE("lens", 1.1, 0.05, 0, 0, 0) + pl.NIE("clump", radius, 0, 0, 0.9, -0.8, core=0.02)
    source = pl.Sersic("source", *KNOWN_SOURCE)
    return pl.simulate(
        lens, source, shape=(26, 26), pixel_scale=0.15, noise=0.05, psf_fwhm=0.3, random_seed=0
    )


def test_the_likelihood_is_the_sum_over_counts_of_clumps():
    data = clumpy_image(0.1)
    rows = {"einstein_radius": [0.1, 0.03], "x": [0.9, -0.4], "y": [-0.8, 1.0], "angle": [0, 40]}
    shape, chances = {"core": 0.02, "axis_ratio": 0.9}, [0.2, 0.3, 0.5]
    model = clumpy_model(data, lambda: pl.BlobLens("clumps", 2, chances, **rows, **shape))

    def logp(count, radius):
        parts = [
            pl.NIE(f"c{i}", **{k: v[i] for k, v in rows.items()}, **shape) for i in range(count)
        ]
        plain = clumpy_model(data, lambda: sum(parts, pl.Shear("none", 0, 0)))
        return ParameterVector(plain).build_evaluator([plain.datalogp])(np.array([radius]))[0]

    def summed(radius):
        return special.logsumexp([logp(count, radius) for count in range(3)], b=chances)

    [value], near = model.value_vars, {"radius_interval__": 0.02}
    both = model.compile_fn(
        [model.datalogp, pytensor.grad(model.datalogp, value)], mode="FAST_COMPILE"
    )
    assert both(near)[0] == pytest.approx(summed(0.02))
    assert both(near)[1] == pytest.approx((summed(0.020001) - summed(0.019999)) / 2e-6, rel=1e-4)
    assert np.isfinite(pm.draw(model["image"], random_seed=0, mode="FAST_COMPILE")).all()


@pytest.mark.parametrize("radius", [0.1, 1e-9])
@pytest.mark.slow
def test_a_clump_is_found_only_where_there_is_one(radius):
    model = clumpy_model(clumpy_image(radius), lambda: pl.BlobLens("clumps", 3))
    idata = pl.sample(model, draws=100, random_seed=0, progressbar=False, **SHORT_CHAINS)
    chances, table = pl.count_probability(idata), pl.quantities(idata)
    if radius < 0.01:
        assert np.log((1 - chances[0]) / 3 / chances[0]) < 1
        return
    assert chances[0] < 0.01
    found = idata["lensing/image0/lens"].to_dataset().median()
    np.testing.assert_allclose([found["clump_x"], found["clump_y"]], [0.9, -0.8], atol=0.1)
    assert "clump_count" in table.index and "clumps::x" not in idata["posterior"]
    pl.plot_clumps(idata).canvas.draw()
    plt.close("all")


def test_the_simulated_cswa31_has_the_papers_outline():
    mock = pl.simulate_cswa31(0)
    assert (len(mock.members), mock.redshifts[0]) == (11, 0.683)
    assert [band.image.shape for band in mock.bands.values()] == [(64, 64)] * 3
    assert mock.einstein_radii.max() == mock.einstein_radii[0] == pytest.approx(6, abs=0.3)
    assert pl.cswa31_model(mock.bands, mock.members)["lens::x"].type.shape == (11,)


def test_light_left_round_a_group_s_centre_is_not_its_ring():
    blank = pl.Imaging(np.zeros((160, 160)), 1.0, pl.gaussian_psf(0.2, 0.1), 0.1)
    z = np.tensordot([1, 1j], blank.coordinates, 1)
    significance = 12.0 * ((abs(abs(z) - 0.55) < 0.15) | (abs(abs(z) - 4.5) < 0.3) & (z.real < -3))
    group = blank.with_galaxies(np.array([[0, 0, 0, 0], [1.2, 1.0, 0, 0]]))
    assert _measure_ring(group, significance, np.zeros(2))[0] == pytest.approx(4.5, abs=0.4)
