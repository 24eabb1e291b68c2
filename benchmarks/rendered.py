"""Random lenses that lenstronomy renders, with 7 x 7 rays a pixel, so that no code is shared."""

import numpy as np
from lenstronomy.Data.imaging_data import ImageData
from lenstronomy.Data.psf import PSF
from lenstronomy.ImSim.image_model import ImageModel
from lenstronomy.LensModel.lens_model import LensModel
from lenstronomy.LightModel.light_model import LightModel
from lenstronomy.Util.simulation_util import data_configure_simple
from scipy import signal

import pymc_lensing as pl

SIZE, FINE = 64, 7


def _shape(rng, flattest):
    q, turn = rng.uniform(flattest, 0.95), rng.uniform(0, 2 * np.pi)
    return {"e1": (1 - q) / (1 + q) * np.cos(turn), "e2": (1 - q) / (1 + q) * np.sin(turn)}


def _sersic(amp, radius, index, shape, x, y):
    return {
        "amp": amp,
        "R_sersic": radius,
        "n_sersic": index,
        "center_x": x,
        "center_y": y,
        **shape,
    }


def _nfw(truth, mass, scale):
    """lenstronomy's NFW, scaled to a mean convergence of 1 inside the Einstein radius."""
    radius = truth["einstein_radius"]
    pull = LensModel(["NFW"]).alpha(radius, 0, [{"Rs": scale, "alpha_Rs": 1}])[0]
    return {"Rs": scale, "alpha_Rs": radius / pull, **mass}


def draw(family, seed, peak_snr=None, lens_light=None):
    """An image and the truth. The seed's last bits choose ground or space, smooth or clumpy."""
    rng = np.random.default_rng([seed, *family.encode()])
    ground, clumpy = seed % 2, seed // 2 % 2
    pixel, seeing = (0.2, 0.7) if ground else (0.06, 0.13)
    radius = pixel * rng.uniform(11, 17)
    truth = {"einstein_radius": radius, **_shape(rng, 0.8 if family == "nfw" else 0.55)}
    truth |= dict(zip(("x", "y"), rng.normal(0, 0.7 * pixel, 2), strict=True))
    shear = dict(zip(("gamma1", "gamma2"), rng.normal(0, 0.04, 2), strict=True))
    mass = {"e1": truth["e1"], "e2": truth["e2"], "center_x": truth["x"], "center_y": truth["y"]}
    truth["slope"] = rng.normal(2, 0.2) if family == "pl" else 2.0
    if family == "nfw":
        names, first = ["NFW_ELLIPSE_CSE", "SHEAR"], _nfw(truth, mass, radius * rng.uniform(3, 8))
    else:
        names, first = ["EPL", "SHEAR"], {"theta_E": radius, "gamma": truth["slope"], **mass}

    # Offsets run from inside the caustic, which makes rings and quads, to well outside it.
    unit = radius * (0.4 if family == "nfw" else min(truth["slope"] - 1, 1))
    offset = unit * rng.uniform(0.02, 0.45) * np.exp(2j * np.pi * rng.random())
    x, y, size = truth["x"] + offset.real, truth["y"] + offset.imag, unit * rng.uniform(0.08, 0.2)
    source = [_sersic(1, size, rng.uniform(0.7, 1.2 if clumpy else 2), _shape(rng, 0.4), x, y)]
    for dx, dy in rng.normal(0, 0.7 * size, (clumpy * rng.integers(3, 6), 2)):
        knot = rng.uniform(1.5, 4), size * rng.uniform(0.2, 0.35), 0.5, _shape(rng, 0.6)
        source.append(_sersic(*knot, x + dx, y + dy))
    # Two components, twisted against each other, which no one Sersic or set of Gaussians matches.
    galaxy = [
        _sersic(amp, radius * size, index, {k: truth[k] + rng.normal(0, 0.04) for k in ("e1", "e2")}, truth["x"], truth["y"])
        for amp, size, index in ((4, 0.35, 3.5), (1, 1.1, 1.0))
    ]  # fmt: skip

    def light(parts):
        return LightModel(["SERSIC_ELLIPSE"] * len(parts))

    model = ImageModel(
        ImageData(**data_configure_simple(SIZE + 16, pixel, 1, 1)), PSF("NONE"), LensModel(names),
        light(source), light(galaxy), kwargs_numerics={"supersampling_factor": FINE},
    )  # fmt: skip
    arcs, psf = (
        model.source_surface_brightness(source, [first, shear]),
        pl.gaussian_psf(seeing, pixel),
    )
    grid = np.mgrid[-12 * size : 12 * size : size / 40, -12 * size : 12 * size : size / 40]
    unlensed = light(source).surface_brightness(x + grid[0].ravel(), y + grid[1].ravel(), source)
    truth["magnification"] = arcs.sum() / (unlensed.sum() * (size / 40) ** 2)
    arcs, lit = (
        signal.fftconvolve(sharp, psf, "same")[8:-8, 8:-8]
        for sharp in (arcs, model.lens_surface_brightness(galaxy))
    )
    noise = arcs.max() / (peak_snr or np.exp(rng.uniform(np.log(12), np.log(60))))
    truth["lens_light"] = bool(seed % 5 == 4 if lens_light is None else lens_light)
    image = arcs + truth["lens_light"] * lit * rng.uniform(8, 30) * arcs.max() / lit.max()
    return pl.Imaging(rng.normal(image, noise), noise, psf, pixel), truth | shear
