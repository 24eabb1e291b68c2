"""A random lens before distinct blobs, rendered more finely than it is fitted."""

import numpy as np

import pymc_lensing as pl


def blob_mock(count, seed, peak_snr=20):
    """A 64 x 64 image of distinct Sersic blobs behind an SIE with shear, and the truth."""
    rng = np.random.default_rng([seed, count])
    truth = {"einstein_radius": rng.uniform(1.4, 1.8)}
    truth |= zip(("e1", "e2", "x", "y"), rng.normal(0, [0.08, 0.08, 0.04, 0.04]), strict=True)
    shear = dict(zip(("gamma1", "gamma2"), rng.normal(0, 0.03, 2), strict=True))
    lens = pl.SIE("lens", **truth) + pl.Shear("shear", **shear)
    turns = 2j * np.pi * (np.arange(count) / count + rng.random())
    spots = rng.normal(0, 0.1) + 1j * rng.normal(0, 0.1) + 0.08 * (count + 1) * np.exp(turns)
    blobs = [
        pl.Sersic(
            f"blob{i}", rng.uniform(0.6, 1), rng.uniform(0.07, 0.13), rng.uniform(0.5, 1.2),
            x=spot.real, y=spot.imag, axis_ratio=rng.uniform(0.5, 0.95), angle=rng.uniform(0, 180),
        )
        for i, spot in enumerate(spots)
    ]  # fmt: skip
    source = sum(blobs[1:], blobs[0])
    clean = pl.simulate(lens, source, shape=(64, 64), pixel_scale=0.1, noise=1e-9, psf_fwhm=0.25)
    unlensed = source(*np.mgrid[-2:2:0.005, -2:2:0.005]).sum() * 0.005**2
    truth["magnification"] = clean.image.sum() * 0.1**2 / unlensed
    noise = clean.image.max() / peak_snr
    return pl.Imaging(rng.normal(clean.image, noise), noise, clean.psf, 0.1), truth | shear
