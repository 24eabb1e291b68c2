"""Figures of a fit. Each works on a result reopened from netCDF, and returns the Figure."""

from collections.abc import Callable, Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure
from scipy import ndimage

from pymc_lensing.data.validation import Floats
from pymc_lensing.inference.evidence import DECISIVE_NATS, compare
from pymc_lensing.plots.panels import add_label, create_panels, show_image, show_source
from pymc_lensing.results import stored


def plot_fit(idata: xr.DataTree, image: str | None = None) -> Figure:
    """Plot the data, the model with critical curves, the residuals and the source with caustics.

    The lens light is subtracted from the data and the model. Residuals are (data - model) / noise.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of `sample` or `reconstruct`.
    image : str, optional
        The name of a LensedImage; by default the first.

    Returns
    -------
    matplotlib.figure.Figure
        A row of four panels for each band.
    """
    system, bands = stored.get_system(idata, image), stored.get_bands(idata, image)
    figure, rows = create_panels(len(bands), 4)
    for (data, model, residual, source), band in zip(rows, bands, strict=True):
        arcs = band["model"] - band["lens_light"]
        less = " less lens light" if band["lens_light"].fillna(0).any() else ""
        scale = {"vmin": -2 * float(band["fitted_noise"].median()), "vmax": float(arcs.max())}
        scale["vmax"] = max(scale["vmax"], -scale["vmin"])
        show_image(data, band, band["image"] - band["lens_light"], f"Data{less}", **scale)
        show_image(model, band, arcs, "Model", **scale)
        model.plot(*system["critical_curves"].values, color="cyan", lw=0.7)
        if "member" in system.dims:
            x, y = (system[f"member_{key}"].mean(("chain", "draw")) for key in "xy")
            model.plot(x, y, "+", color="lime", ms=5)
        ratio = (band["image"] - band["model"]) / band["noise"]
        show_image(residual, band, ratio, r"Residual / $\sigma$", cmap="RdBu_r", vmin=-4, vmax=4)
        show_source(source, band, band["source"], "Source", vmin=0)
        source.plot(*system["caustics"].values, color="cyan", lw=0.7)
        add_label(data, band.attrs["name"])
    return figure


def plot_mask(idata: xr.DataTree, image: str | None = None) -> Figure:
    """Plot each band's image on an asinh scale, with the fitted pixels outlined.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of `sample` or `reconstruct`.
    image : str, optional
        The name of a LensedImage; by default the first.

    Returns
    -------
    matplotlib.figure.Figure
    """
    bands = stored.get_bands(idata, image)
    figure, [row] = create_panels(1, len(bands))
    for axes, band in zip(row, bands, strict=True):
        mask, noise = band["mask"].values, float(band["fitted_noise"].median())
        stretched = np.arcsinh((band["image"] - band["image"].median()) / (2 * noise))
        grow = np.ptp(np.argwhere(mask), axis=0).max() // 2
        near = band.assign(mask=(("y", "x"), ndimage.maximum_filter(mask, 2 * grow + 1)))
        show_image(
            axes, near, stretched, r"asinh(image / 2$\sigma$)", cmap="gray_r", vmin=-1, vmax=6
        )
        add_label(axes, band.attrs["name"])
        rows, columns = np.indices(mask.shape)
        x, y = np.tensordot(band["placement"].values, [columns, rows, 1 + 0 * rows], 1)
        axes.contour(x, y, mask, [0.5], colors="C3", linewidths=0.8)
    return figure


def plot_source(idata: xr.DataTree, image: str | None = None) -> Figure:
    """Plot the source's posterior mean, its standard deviation and their ratio.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of `sample` or `reconstruct`.
    image : str, optional
        The name of a LensedImage; by default the first.

    Returns
    -------
    matplotlib.figure.Figure
        A row for each band. A pixelised source's mesh is drawn over the standard deviation.
    """
    system, bands = stored.get_system(idata, image), stored.get_bands(idata, image)
    figure, rows = create_panels(len(bands), 3)
    for (mean, error, significance), band in zip(rows, bands, strict=True):
        show_source(mean, band, band["source"], "Source", vmin=0)
        mean.plot(*system["caustics"].values, color="cyan", lw=0.7)
        show_source(error, band, band["source_error"], "Standard deviation", cmap="viridis")
        ratio = (band["source"] / band["source_error"]).fillna(0)
        show_source(significance, band, ratio, "Significance", cmap="cividis", vmin=0)
        if "mesh_points" in band:
            centre = [band[axis].values.mean() for axis in ("source_x", "source_y")]
            x, y = (centre + band["mesh_points"].values * float(band["source_radius"])).T
            error.triplot(x, y, band["mesh_triangles"].values, color="white", lw=0.2, alpha=0.6)
        add_label(mean, band.attrs["name"])
    return figure


def plot_lensed_part(
    idata: xr.DataTree,
    where: Callable[[Floats, Floats], Any],
    band: str | None = None,
    image: str | None = None,
) -> Figure:
    """Plot the source, the image of one region of it, and the image of the remainder.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of `sample` or `reconstruct`.
    where : callable
        Maps arrays of source-plane x and y, in arcsec, to a boolean array of their shape.
    band : str, optional
        The name of a band; by default the first.
    image : str, optional
        The name of a LensedImage; by default the first.

    Returns
    -------
    matplotlib.figure.Figure
    """
    maps = stored.get_band(idata, band, image)
    figure, [[source, part, rest]] = create_panels(1, 3)
    show_source(source, maps, maps["source"], "Source", vmin=0)
    x, y = np.meshgrid(maps["source_x"], maps["source_y"])
    source.contour(x, y, where(x, y).astype(float), [0.5], colors="cyan", linewidths=0.8)
    chosen, whole = (stored.render_source_part(maps, w) for w in (where, lambda x, y: True))
    show_image(part, maps, chosen, "Image of the chosen part", vmin=0, vmax=np.nanmax(whole))
    show_image(rest, maps, whole - chosen, "Image of the rest", vmin=0, vmax=np.nanmax(whole))
    return figure


def plot_regularisation(
    idata: xr.DataTree, band: str | None = None, image: str | None = None
) -> Figure:
    """Plot ln Z over the splitting factor and the regularisation weight, which chose the mesh.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of `sample` or `reconstruct`, with an adapted PixelSource.
    band : str, optional
        The name of a band; by default the first.
    image : str, optional
        The name of a LensedImage; by default the first.

    Returns
    -------
    matplotlib.figure.Figure
    """
    maps = stored.get_band(idata, band, image)
    if "scan_log_evidence" not in maps:
        raise ValueError("this result has no adapted mesh: it needs a PixelSource and pl.adapt")
    figure, axes = plt.subplots(figsize=(5.6, 3.6), layout="constrained")
    scan, nodes = maps["scan_log_evidence"].values, maps["scan_nodes"].values
    floor = max(min(-30.0, 1.5 * scan.max(axis=1).min()), scan.min())
    cells = axes.pcolormesh(maps["scan_weight"], np.arange(len(nodes)), scan, vmin=floor, vmax=0)
    figure.colorbar(cells, label=r"$\Delta \ln Z$")
    chosen = np.argmax(np.where(nodes == int(maps["mesh_nodes"]), scan.max(axis=1), -np.inf))
    axes.plot(maps["scan_weight"][scan[chosen].argmax()], chosen, "k*", ms=12, label="chosen")
    splittings = maps["scan_splitting"].values
    names = [
        f"{s:.3g} ({n})" if s > 0 else f"({n})" for s, n in zip(splittings, nodes, strict=True)
    ]
    axes.set_yticks(range(len(nodes)), names)
    axes.set(xscale="log", xlabel="Regularisation weight", ylabel="Splitting factor (nodes)")
    axes.set_xlim(*maps["scan_weight"].values[[0, -1]])
    axes.tick_params("x", which="minor", labelbottom=False)
    axes.legend(loc="lower left")
    return figure


def plot_comparison(fits: Mapping[str, xr.DataTree] | pd.DataFrame) -> Figure:
    """Plot each model's ln Z minus that of the best, with its error.

    Parameters
    ----------
    fits : dict of str to xarray.DataTree, or pandas.DataFrame
        Results for the same data by name, or the table that `compare` returns.

    Returns
    -------
    matplotlib.figure.Figure
        Differences in the shaded interval are not decisive.
    """
    table = fits if isinstance(fits, pd.DataFrame) else compare(fits)
    figure, axes = plt.subplots(figsize=(6, 1.3 + 0.45 * len(table)), layout="constrained")
    rows = np.arange(len(table))
    axes.axvspan(-DECISIVE_NATS, DECISIVE_NATS, color="0.92", label="not decisive")
    axes.errorbar(table["log_bayes_factor"], rows, xerr=table["error"], fmt="o", label="as fitted")
    if "second_prior_log_bayes_factor" in table:
        second = table["second_prior_log_bayes_factor"]
        axes.plot(second, rows + 0.15, "D", mfc="none", color="C1", label="second source prior")
    axes.set_xscale("symlog", linthresh=DECISIVE_NATS, subs=range(2, 10))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(rows, [str(name) for name in table.index], parse_math=False)
    axes.set(xlabel=r"$\ln Z - \ln Z_\mathrm{best}$", ylim=(len(table) - 0.5, -0.5))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure
