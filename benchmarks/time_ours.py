"""Every workload through compiled PyTensor graphs and PyMC models. It also writes the data."""

import time

import workloads as w  # isort: skip
import pymc as pm
import pytensor
import pytensor.tensor as pt

import pymc_lensing as pl

np, PSF = w.np, pl.gaussian_psf(0.12, w.PIXEL)
FAMILIES = {"sie": (pl.SIE, None), "pl": (pl.PowerLaw, "slope"), "nfw": (pl.NFW, "scale_radius")}


def mass(family, v):
    profile, key = FAMILIES[family]
    return profile("lens", *(v[i] for i in range(5)), **({key: v[5]} if key else {}))


def parts(family, vector, length):
    lens, shear, lights = w.scene_parts(np.arange(length), family)
    light = [
        pl.Sersic(f"source{i}", vector[at[0]] * w.PIXEL**2, *(vector[j] for j in at[1:]))
        for i, at in enumerate(lights)
    ]
    total = mass(family, vector[lens]) + pl.Shear("shear", *(vector[j] for j in shear))
    return total, sum(light[1:], light[0]) if light else None


def imaging(family, count):
    truth = w.scene_vector(family, count)
    scene = parts(family, truth, len(truth))
    data = pl.simulate(
        *scene, pixel_scale=w.PIXEL, noise=w.NOISE, psf=PSF, oversample=2, random_seed=1
    )
    np.save(w.FOLDER / f"{family}{count}.npy", data.image)
    np.save(w.FOLDER / "psf.npy", PSF)
    return data


def clock_model(workload, model, vector):
    [value] = model.value_vars
    w.clock(workload, pm.compile([value], model.logp(), trust_input=True), vector)
    both = model.logp_dlogp_function(ravel_inputs=True)
    both.set_extra_values({})
    w.clock(f"{workload}, gradient", both, vector)


def whole_fit(workload, source, data):
    start = time.perf_counter()
    with pm.Model():
        pl.LensedImage("image", pl.SIE("lens") + pl.Shear("shear"), source("source"), observed=data)
        idata = pl.sample(cores=1, random_seed=1, progressbar=False, second_prior=False)
    elapsed, radii = time.perf_counter() - start, idata["posterior"]["lens::einstein_radius"].values
    copies = np.unique(radii, return_counts=True)[1]
    details = {"draws": radii.size**2 / (copies**2).sum(), "error": pl.log_evidence(idata)[1]}
    w.report(workload, 1e3 * elapsed, radius=radii.mean(), problems=pl.problems(idata), **details)


w.FOLDER.mkdir(exist_ok=True)
images = {scene: imaging(*scene) for scene in w.SCENES}
for family, shape in w.SHAPES.items() if w.wanted("D") else []:
    v, start = pt.dvector(), np.array(w.LENS + shape)
    alpha = mass(family, v).deflection(pytensor.shared(w.X), pytensor.shared(w.Y))
    total = sum(
        component @ pytensor.shared(pull) for component, pull in zip(alpha, w.PULLS, strict=True)
    )
    views = [pytensor.Out(component, borrow=True) for component in alpha]
    w.clock(f"D {family}", pytensor.function([v], views), start)
    w.clock(f"D {family}, gradient", pytensor.function([v], [total, pt.grad(total, v)]), start)
for family, count in w.SCENES if w.wanted("P") else []:
    start = w.scene_vector(family, count)
    with pm.Model() as model:
        scene = parts(family, pm.Normal("all", start, 1), len(start))
        pl.LensedImage("image", *scene, images[family, count], noise_base=0, noise_tau=0)
    clock_model(f"P {family} {count}", model, start)
if w.wanted("X"):
    start = np.append(w.scene_vector("pl", 0), 1.0)
    with pm.Model() as model:
        v = pm.Normal("all", start, 0.01)
        source = pl.PixelSource("source", mesh="regular", nodes=900, weight=v[-1])
        data = images["pl", 1].annulus(*w.ANNULUS)
        pl.LensedImage("image", parts("pl", v, len(start) - 1)[0], source, data, noise_scale=1)
        pl.adapt()
    clock_model("X", model, start)
if w.wanted("E"):
    whole_fit("E Sersic", pl.Sersic, images["sie", 1])
    whole_fit("E pixelised", pl.PixelSource, images["sie", 1].annulus(*w.ANNULUS))
