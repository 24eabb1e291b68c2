"""Six lens models of the Cosmic Horseshoe from the INT, as a Markdown table.

Usage: horseshoe.py [SEEDS] [LENS ...], with the image at
$PYMC_LENSING_DATA/horseshoe-int/image.fits.
"""

import os
import sys
from pathlib import Path

import pymc as pm

import pymc_lensing as pl
from pymc_lensing.models.mass.families import declare_named_lens
from pymc_lensing.results.physical import format_with_error

LENSES = [family + shear for shear in ("", "+shear") for family in ("sie", "pl", "nfw")]
SHOWN = ("einstein_radius", "axis_ratio", "slope", "shear", "kappa0", "ring_mass")


def main(seeds=1, *lenses):
    if "PYMC_LENSING_DATA" not in os.environ:
        sys.exit("Skipped: PYMC_LENSING_DATA is not set.")
    image = Path(os.environ["PYMC_LENSING_DATA"], "horseshoe-int/image.fits")
    data, fits = pl.read_imaging(image, noise=12.3, psf_fwhm=1.37).annulus(3, 6.9), {}
    for name in lenses or LENSES:
        with pm.Model() as model:
            lens = declare_named_lens(name, nfw_scale_radius=20.51)
            pl.LensedImage("image", lens, pl.PixelSource("source"), observed=data)
        for seed in range(1, int(seeds) + 1):
            idata = pl.sample(model, random_seed=seed, progressbar=False, second_prior=seed == 1)
            fits.setdefault(name, idata)
            table = pl.quantities(idata, redshifts=(0.44, 2.379))
            cells = [
                format_with_error(*table.loc[key, ["mean", "sd"]]) if key in table.index else ""
                for key in SHOWN
            ]
            cells = [name, *cells, format_with_error(*pl.log_evidence(idata))]
            print("|", " | ".join(cells), "|", *pl.problems(idata), flush=True)
    print(pl.compare(fits).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
