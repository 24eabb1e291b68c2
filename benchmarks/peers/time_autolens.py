"""Every workload for PyAutoLens, on the path that is fastest for each. It orders pairs (y, x)."""

import time
from functools import partial

import workloads as w  # isort: skip
import autofit as af
import autolens as al
import jax.numpy as jnp

np, MESH = w.np, (30, 30)


def imaging(name, annulus=False):
    def wrap(array):
        return al.Array2D.no_mask(array[::-1].copy(), pixel_scales=w.PIXEL)

    image = w.load(name)
    data = al.Imaging(
        wrap(image), wrap(w.NOISE + 0 * image), psf=al.Convolver(kernel=wrap(w.load("psf")))
    )
    if annulus:
        data = data.apply_mask(al.Mask2D.circular_annular(image.shape, *w.ANNULUS, w.PIXEL))
    return data.apply_over_sampling(over_sample_size_lp=2, over_sample_size_pixelization=2)


def mass(family, v):
    place = {"ell_comps": (v[2], v[1]), "centre": (v[4], v[3])}
    if family == "nfw":
        return al.mp.NFW(kappa_s=v[0] / 7, scale_radius=v[5], **place)
    if family == "pl":
        return al.mp.PowerLawIntermediate(einstein_radius=v[0], slope=v[5], **place)
    return al.mp.Isothermal(einstein_radius=v[0] / (1 - v[1] ** 2 - v[2] ** 2) ** 0.5, **place)


def tracer(family, vector, **source):
    lens, shear, lights = w.scene_parts(vector, family)
    for i, v in enumerate(lights):
        source[f"light{i}"] = al.lp.Sersic(
            (v[6], v[5]), (v[4], v[3]), v[0] * w.PIXEL**2, v[1], v[2]
        )
    front = al.Galaxy(0.5, mass=mass(family, lens), shear=al.mp.ExternalShear(shear[0], shear[1]))
    return al.Tracer([front, al.Galaxy(1.0, **source)])


def deflection(family, grid, v):
    return mass(family, v).deflections_yx_2d_from(grid=grid, xp=jnp).array.T[::-1]


def likelihood(family, data, v):
    return al.FitImaging(data, tracer(family, v), xp=jnp).figure_of_merit


def evidence(data, xp, v):
    pixels = al.Pixelization(al.mesh.RectangularUniform(MESH), al.reg.Constant(v[-1]))
    settings = al.Settings(
        use_positive_only_solver=False, use_border_relocator=False, lazy_sparse_operator="off"
    )
    return al.FitImaging(
        data, tracer("pl", v[:-1], pixelization=pixels), settings=settings, xp=xp
    ).figure_of_merit


def free(profile, spread=None, **bounds):
    model = af.Model(profile, **{key: af.UniformPrior(*pair) for key, pair in bounds.items()})
    if spread:
        model.centre.centre_0, model.centre.centre_1 = (af.GaussianPrior(0, spread) for _ in "yx")
        shape = model.ell_comps
        shape.ell_comps_0, shape.ell_comps_1 = (af.UniformPrior(-0.5, 0.5) for _ in "yx")
    return model


def whole_fit(workload, analysis, **source):
    sie = free(al.mp.Isothermal, 0.1, einstein_radius=(0.3, 3))
    shear = free(al.mp.ExternalShear, gamma_1=(-0.2, 0.2), gamma_2=(-0.2, 0.2))
    galaxies = af.Collection(
        lens=af.Model(al.Galaxy, redshift=0.5, mass=sie, shear=shear),
        source=af.Model(al.Galaxy, redshift=1.0, **source),
    )
    start = time.perf_counter()
    search = af.Nautilus(n_live=100, n_batch=50, seed=1, number_of_cores=1)
    weights = np.array(search.fit(af.Collection(galaxies=galaxies), analysis).samples.weight_list)
    w.report(
        workload, 1e3 * (time.perf_counter() - start), draws=weights.sum() ** 2 / (weights**2).sum()
    )


for family, shape in w.SHAPES.items() if w.wanted("D") else []:
    grid = al.Grid2DIrregular(np.transpose([w.Y, w.X]))
    w.clock_jax(f"D {family}", partial(deflection, family, grid), np.array(w.LENS + shape))
for family, count in w.SCENES if w.wanted("P") else []:
    function = partial(likelihood, family, imaging(f"{family}{count}"))
    w.clock_jax(f"P {family} {count}", function, w.scene_vector(family, count), batch=0)
if w.wanted("X"):
    vector = np.append(w.scene_vector("pl", 0), 10.0)
    w.clock("X", partial(evidence, imaging("pl1", True).apply_sparse_operator_cpu(), np), vector)
    w.clock_jax("X", partial(evidence, imaging("pl1", True), jnp), vector, batch=0)
if w.wanted("E"):
    light = free(al.lp.Sersic, 0.3, effective_radius=(0.02, 2), sersic_index=(0.5, 5))
    light.intensity = af.LogUniformPrior(1e-4, 10)
    whole_fit("E Sersic", al.AnalysisImaging(imaging("sie1"), use_jax=True), light=light)

    # It is given the true image positions, which it needs to reject demagnified sources.
    solver = al.PointSolver.for_grid(
        al.Grid2D.uniform((w.SIZE, w.SIZE), w.PIXEL), 0.01, magnification_threshold=0.1
    )
    images = solver.solve(tracer("sie", w.scene_vector("sie", 0)), tuple(w.SOURCES[0][:4:-1]))
    analysis = al.AnalysisImaging(
        imaging("sie1", True).apply_sparse_operator_cpu(),
        positions_likelihood_list=[al.PositionsLH(positions=images, threshold=0.3)],
        settings=al.Settings(use_positive_only_solver=False),
        use_jax=False,
    )
    smoothness = af.Model(al.reg.Constant, coefficient=af.LogUniformPrior(0.1, 1e4))
    mesh = al.mesh.RectangularBilinearAdaptDensity(MESH)
    whole_fit(
        "E pixelised",
        analysis,
        pixelization=af.Model(al.Pixelization, mesh=mesh, regularization=smoothness),
    )
