"""Time each feature through Python and the command line. Usage: features.py [SEED] [SECTION ...]

The last column is the part of the time in which numba was compiling, which later runs are spared.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pymc as pm
from blob_mock import blob_mock
from numba.core import event
from rendered import draw
from scipy import signal

import pymc_lensing as pl
from pymc_lensing.inference.search.lens import pilot_cache
from pymc_lensing.models.mass.families import declare_named_lens
from pymc_lensing.plots.report import render_report, summarise_fits

CLI = Path(sys.executable).with_name("pymc-lensing")
SIE = pl.SIE("lens", 1.2, 0.07, 0.1, 0, 0)
MEMBERS = pd.DataFrame({"x": [0, 1.9, -0.9], "y": [0, -0.7, 0.4], "axis_ratio": 0.8, "angle": 20})


@contextmanager
def timed(label):
    start, compiling = time.perf_counter(), []
    with event.install_timer("numba:compile", compiling.append):
        yield
    print(f"| {label} | {time.perf_counter() - start:.1f} | {sum(compiling):.0f} |", flush=True)


def command(label, *words):
    with timed(label):
        subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True)


def fit(label, data, lens="sie+shear", source=pl.PixelSource, light=None, members=None, **options):
    pilot_cache.clear()  # or later fits of one image would skip most of the search
    with timed(label), pm.Model() as model:
        mass = declare_named_lens(lens, None, members) if isinstance(lens, str) else lens()
        pl.LensedImage("image", mass, source("source"), data, light and light("light"))
        return model, pl.sample(**{"random_seed": 1, "progressbar": False, "cores": 2} | options)


def simulated(lens, seed, size, pixel, noise, seeing):
    source = pl.Sersic("a", 1, 0.15, 1, 0.1, 0, 0.1, 0.05) + pl.Sersic(
        "b", 1, 0.06, 1, 0, 0, -0.05, 0.2
    )
    return pl.simulate(
        lens,
        source,
        shape=(size, size),
        pixel_scale=pixel,
        noise=noise,
        psf_fwhm=seeing,
        random_seed=seed,
    )


def on_each(label, *arguments, **options):
    """The first use, and then one core against two."""
    for when, cores in (("first use", 2), ("one core", 1), ("two cores", 2)):
        result = fit(f"{label}, {when}", *arguments, **options, cores=cores)
    return result


def after_a_fit(model, idata):
    with timed("50 prior predictive images"):
        pm.sample_prior_predictive(50, model, random_seed=0)
    with timed("posterior_predictive"):
        pl.posterior_predictive(idata)
    with timed("quantities"):
        pl.quantities(idata, (0.4, 2.0))
    with timed("plot_fit"):
        pl.plot_fit(idata).canvas.draw()
    with timed("The report of one model"):
        render_report({"sie": idata}, summarise_fits({"sie": idata}), "")
    with tempfile.TemporaryDirectory() as name, timed("export"):
        pl.export(idata, Path(name))


def fit_command(lit, *cores):
    with tempfile.TemporaryDirectory() as name:
        np.save(image := Path(name, "image.npy"), lit.image)
        np.save(psf := Path(name, "psf.npy"), lit.psf)
        words = [CLI, "fit", image, "--psf", psf, "--pixel-scale", lit.pixel_scale]
        words += ["--noise", lit.noise[0, 0], "--seed", 1]
        for i, count in enumerate(cores):
            out = "--out", Path(name, str(i))
            command(f"The fit command, --cores {count}", *words, *out, "--cores", count)


def one_image(data, lit, seed, **options):
    """What is timed at both sizes. `lit` has a galaxy in front."""
    print(f"{data.mask.sum():,} fitted pixels")
    after_a_fit(*on_each("SIE", data, **options))
    for lens in ("pl", "nfw"):
        fit(lens, data, f"{lens}+shear")
    fit("Sersic source", data, source=pl.Sersic)
    with timed("auto_mask behind a galaxy"):
        masked = pl.auto_mask(lit)
    fit("MultiGaussian lens light", masked, light=pl.MultiGaussian)
    noisier = data.with_image(np.random.default_rng(seed).normal(data.image, data.noise))
    fit("Two bands", {"a": data, "b": noisier.with_added_noise(data.noise)})


def group(seed, size, pixel, seeing):
    given = [pl.SIE(f"m{i}", (1.1, 0.25, 0.12)[i], **row) for i, row in MEMBERS.iterrows()]
    data = simulated(sum(given[1:], given[0]), seed, size, pixel, 0.0055 / pixel, seeing)
    fit("A group of three", data.annulus(0, 2.6), "sie", members=MEMBERS)


def small(seed):
    command("import pymc_lensing", "-c", "import pymc_lensing")
    command("--help", CLI, "--help")
    command("First use of pl.sample, which imports PyMC", "-c", "from pymc_lensing import sample")
    plain, lit = (draw("sie", seed, lens_light=light)[0] for light in (False, True))
    one_image(pl.auto_mask(plain, lens_light=False), lit, seed)
    group(seed, 50, 0.11, 0.25)
    tiny = simulated(SIE, seed, 14, 0.3, 0.2, 0.4)
    lens, source = partial(pl.SIE, "lens", x=0, y=0), partial(pl.PixelSource, nodes=25)
    fit("DNS, on 196 pixels and 25 nodes", tiny, lens, source, method="dns")
    fit_command(lit, 2, 1, 2)


def large(seed):
    data = simulated(SIE, seed, 160, 0.03, 0.2, 0.09)
    galaxy = pl.Sersic("galaxy", 1.5, 0.8, 3, 0.07, 0.1, 0, 0)(*(data.coordinates + 0.01))
    lit = data.with_image(data.image + signal.fftconvolve(galaxy, data.psf, "same"))
    one_image(data.annulus(0.4, 2.2), lit, seed, chains=1, draws=1600)
    group(seed, 140, 0.04, 0.12)
    fit_command(lit, 2)


def blobs(seed):
    on_each("Three blobs", blob_mock(3, seed)[0], source=pl.BlobSource)


def main(seed=4010, *names):
    matplotlib.use("agg")
    for section in (small, large, blobs):
        if section.__name__ in names or not names:
            print(section.__name__)
            section(int(seed))


if __name__ == "__main__":
    main(*sys.argv[1:])
