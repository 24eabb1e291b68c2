"""A lens model is an ordinary PyMC model, and its components can be reused and extended."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from conftest import QUICK_FIT, TRUTH, build_lens_model, simulate_ring
from scipy import ndimage, stats

import pymc_lensing as pl
from pymc_lensing.inference.joint_density import JointDensity
from pymc_lensing.models.copying import get_lens_systems
from pymc_lensing.results import record
from pymc_lensing.results.lens_draws import find_largest_mode
from pymc_lensing.tensors import evaluate_fixed

OPTIONS = {"draws": 100, "random_seed": 0, "second_prior": False, "progressbar": False, **QUICK_FIT}


def compute_logp(model, variables=None):
    return model.compile_logp(variables, mode="FAST_COMPILE")(model.initial_point())


def test_a_copy_gives_the_same_fit_and_leaves_the_original(fitted):
    original = build_lens_model(simulate_ring())
    logp = compute_logp(original)
    idata = pl.sample(original.copy(), random_seed=1, progressbar=False)
    xr.testing.assert_allclose(idata["posterior"].to_dataset(), fitted[1]["posterior"].to_dataset())
    assert compute_logp(original) == logp
    assert compute_logp(fitted[0].copy()) == compute_logp(fitted[0]) != logp


def test_do_and_observe_fix_a_parameter(fitted):
    fixed, observed = (
        pl.sample(verb(fitted[0], {"lens::e1": 0.08}), **OPTIONS) for verb in (pm.do, pm.observe)
    )
    for idata in (fixed, observed):
        assert pl.quantities(idata).loc["e1", ["mean", "sd"]].tolist() == pytest.approx([0.08, 0])
        assert pl.quantities(idata)["mean"]["einstein_radius"] == pytest.approx(1.3, abs=0.01)
    difference = pl.log_evidence(observed)[0] - pl.log_evidence(fixed)[0]
    assert difference == pytest.approx(stats.norm.logpdf(0.08, 0, 0.2), abs=0.15)
    with pytest.raises(ValueError, match="build a new model"):
        pl.sample(pm.observe(fitted[0], {"image": np.zeros((34, 38))}))


def test_do_keeps_the_order_of_the_images():
    with pm.Model() as model:
        lens = pl.SIE("lens")
        for name in ("b", "a", "c"):
            pl.LensedImage(name, lens, pl.Sersic(f"{name}_source"), simulate_ring())
    systems = get_lens_systems(pm.do(model, {"lens::x": 0.0}))
    assert [system.name for system in systems] == ["b", "a", "c"]


def test_a_blobby_model_survives_do():
    model = build_lens_model(simulate_ring(), source=lambda: pl.BlobSource("source", 2))
    joint = JointDensity(pm.do(model, {"source::spread": 0.1, "lens::x": 0.02}))
    [layout], [original_layout] = joint.blob_layouts, JointDensity(model).blob_layouts
    assert layout.indices.shape == original_layout.indices.shape
    [logp] = joint.vector.build_evaluator([joint.build_logp()])(joint.vector.prior_median)
    assert np.isfinite(logp)


@pytest.mark.slow
def test_lenses_in_nested_models_share_a_prior():
    with pm.Model() as model:
        radius = pm.Normal("radius", 1.3, 0.2)
        for seed, name in enumerate(("first", "second")):
            with pm.Model(name):
                lens = pl.SIE("lens", radius, x=0.02, y=-0.03)
                pl.LensedImage(
                    "image", lens, pl.PixelSource("source", nodes=100), simulate_ring(seed=seed)
                )
    idata = pl.sample(model, **OPTIONS)
    assert float(idata["posterior"]["radius"].mean()) == pytest.approx(1.3, abs=0.005)
    assert {"first::lens::axis_ratio", "second::lens::axis_ratio"} <= set(idata["posterior"])
    assert pl.quantities(idata, image="second::image")["mean"]["e1"] == pytest.approx(
        0.08, abs=0.015
    )
    assert pl.problems(idata) == []


@pytest.mark.parametrize("family", [pl.SIE, pl.Group])
def test_an_overridden_deflection_is_used_everywhere(family):
    class Displaced(family):
        def deflection(self, x, y):
            alpha_x, alpha_y = super().deflection(x, y)
            return alpha_x + 0.5, alpha_y

    members = [[[0, 0]]] if family is pl.Group else []
    lens = Displaced("lens", *members, einstein_radius=1.0, e1=0, e2=0, x=0, y=0)
    for total in (lens, lens + pl.Shear("none", 0, 0)):
        assert evaluate_fixed(total.deflection(2.0, 0.0)[0]) == pytest.approx(1.5)
        assert evaluate_fixed(total.trace_rays(pt.as_tensor([[2.0], [0.0]])))[0] == pytest.approx(
            0.5
        )


def test_a_component_keeps_the_priors_that_are_in_use():
    small, large, light = simulate_ring().annulus(0.6, 1.5), simulate_ring(), pl.Sersic("light")
    with pm.Model() as model:
        lens = pl.SIE("lens")
        pl.LensedImage("small", lens, pl.Sersic("a"), small, light)
        variables = list(model.free_RVs)
        expected = compute_logp(model, variables)
        pl.LensedImage("large", lens, pl.Sersic("b"), large)
    with pm.Model():
        pl.LensedImage("image", pl.SIE("lens"), pl.Sersic("a"), large, light)
        with pytest.raises(ValueError, match="lens has priors in another model"):
            pl.LensedImage("other", lens, pl.Sersic("b"), large)
    assert compute_logp(model, variables) == expected


def test_default_priors_with_no_data_are_refused():
    with pm.Model() as model:
        pm.Normal("image", pl.SIE("lens").deflection(1.0, 0.0)[0], observed=1.0)
    with pytest.raises(ValueError, match="lens is in no LensedImage"):
        pl.sample(model)


def test_a_profile_with_a_plain_number_is_recorded_and_a_fault_keeps_the_posterior(monkeypatch):
    class Isothermal(pl.Mass):
        def deflection(self, x, y):
            strength = self.parameters["einstein_radius"] / pt.sqrt(
                x**2 + y**2 + self.parameters["core"] ** 2
            )
            return strength * x, strength * y

    with pm.Model() as model:
        lens = Isothermal("lens")
        lens.parameters.update(einstein_radius=pm.Uniform("radius", 1, 1.6), core=0.001)
        data = simulate_ring(pl.SIE("lens", 1.3, 0, 0, 0, 0))
        pl.LensedImage("image", lens, pl.PixelSource("source", nodes=100), data)
    means = pl.quantities(pl.sample(model, **OPTIONS))["mean"]
    assert [means["einstein_radius"], means["core"]] == pytest.approx([1.3, 0.001], rel=0.01)
    monkeypatch.setattr(record, "reconstruct_system", None)
    with pytest.warns(UserWarning, match="Only the posterior"):
        idata = pl.sample(model, **OPTIONS)
    assert "could not be made" in pl.problems(idata)[0] and idata["posterior"]["radius"].size == 800


def test_a_sampled_angle_stays_inside_its_prior():
    with pm.Model() as model:
        lens = pl.SIE(
            "lens", 1.3, x=0.02, y=-0.03, axis_ratio=0.82, angle=pm.Uniform("lens::angle", -90, 90)
        )
        pl.LensedImage("image", lens, pl.PixelSource("source", nodes=100), simulate_ring())
    idata = pl.sample(model, **OPTIONS)
    assert float(idata["posterior"]["lens::angle"].mean()) == pytest.approx(-18.4, abs=2)


def test_the_fitted_lens_lies_in_one_mode():
    rng = np.random.default_rng(0)
    points = np.column_stack(
        [rng.normal(size=900), rng.uniform(size=900), rng.exponential(size=900)]
    )
    assert len(find_largest_mode(points)) == 900
    points[:350, 0] += 12
    np.testing.assert_array_equal(find_largest_mode(points), np.arange(350, 900))


def test_no_source_lowers_the_noise_that_was_measured_on_the_sky():
    sky = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(64, 64)), 0.6)
    data = pl.Imaging(sky, None, [[1.0]], 0.1)
    with pm.Model() as model:
        source = pl.Sersic("source", 1e-12, 0.1, 1, 0, 0, 0, 0)
        pl.LensedImage("image", pl.SIE("lens", **TRUTH), source, data, noise_tau=0)
    logp = model.compile_logp(model.observed_RVs, mode="FAST_COMPILE")
    best = max(
        logp({"image::noise_base_loginterval__": np.array(value)})
        for value in np.linspace(-9, 1, 30)
    )
    assert best == pytest.approx(stats.norm.logpdf(sky, 0, data.noise).sum(), abs=0.01)
    assert get_lens_systems(model)[0].noise_model.has_floor


def test_new_pixel_values_are_checked():
    image = (data := simulate_ring()).image.copy()
    image[17, 8] = np.nan
    changed = data.with_image(image)
    assert changed.excluded == 1 and np.isfinite(changed.brightness)
    assert changed.with_image(data.image).excluded == 0
