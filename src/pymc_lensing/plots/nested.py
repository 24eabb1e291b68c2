"""The diagnostics of a nested run."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from pymc_lensing.inference.nested.samples import compute_level_masses
from pymc_lensing.plots.panels import create_panels
from pymc_lensing.results.nested import load_samples


def plot_nested(idata: xr.DataTree) -> Figure:
    """Plot the diagnostics of a nested sampling run.

    The panels show ln L and the posterior mass against the log prior mass ln X, each level's
    compression, and each walker's visits. The posterior mass should fall to zero at the left,
    compressions should lie near -1, and every walker should visit every level.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of `sample(method="dns")`.

    Returns
    -------
    matplotlib.figure.Figure
    """
    samples = load_samples(idata)
    log_x = compute_level_masses(samples.visits.sum(axis=0), samples.exceeds.sum(axis=0))
    shares = np.bincount(samples.shell, samples.compute_weights(samples.log_likelihood), len(log_x))
    figure, [[curve, posterior, compression, visits]] = create_panels(1, 4)
    curve.plot(log_x[1:], samples.thresholds[1:] - samples.log_likelihood.max(), ".-")
    curve.set(xlabel="ln X", ylabel="ln L less its highest")
    curve.set_yscale("symlog")
    curve.set_ylim(top=0)
    posterior.plot(log_x, shares, ".-")
    posterior.set(xlabel="ln X", ylabel="Posterior mass")
    compression.plot(np.diff(log_x), ".-")
    compression.axhline(-1, color="0.6")
    compression.set(xlabel="Level", ylabel="Compression, ln")
    visits.semilogy(samples.visits.T.clip(0.5), lw=0.7)
    visits.set(xlabel="Level", ylabel="Visits by each walker")
    return figure
