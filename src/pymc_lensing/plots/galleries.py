"""Figures of many small panels: draws, blobs and colours. None depends on the blobs' labels."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from astropy.visualization import make_lupton_rgb
from matplotlib.figure import Figure

from pymc_lensing.data.validation import Floats
from pymc_lensing.models.copying import get_lens_systems
from pymc_lensing.plots.panels import create_panels, show_image, show_source
from pymc_lensing.results import stored
from pymc_lensing.results.geometry import build_square_grid
from pymc_lensing.tensors import INTERPRETED


def _build_composite(planes: Any) -> Any:
    """Colours for bands in order from blue to red, each already in a comparable unit."""
    planes = np.nan_to_num(planes)
    blue, red = planes[0], planes[-1]
    green = planes[1:-1].mean(axis=0) if len(planes) > 2 else (blue + red) / 2
    peak = max(np.max(planes), np.finfo(float).tiny)
    with np.errstate(invalid="ignore"):  # it divides by black pixels, and then discards them
        return make_lupton_rgb(red / peak, green / peak, blue / peak, stretch=0.35, Q=5)


def plot_colour(idata: xr.DataTree, image: str | None = None) -> Figure:
    """Plot the mean source as a colour composite, with each band scaled to the same L2 norm.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of `sample` or `reconstruct`, with at least two bands from blue to red.
    image : str, optional
        The name of a LensedImage; by default the first.

    Returns
    -------
    matplotlib.figure.Figure
    """
    bands = stored.get_bands(idata, image)
    if len(bands) < 2:
        raise ValueError("a colour composite needs at least two bands")
    frame = min(bands, key=lambda band: float(band["source_radius"]))
    planes = [
        band["source"].interp_like(frame["source"]).clip(0).fillna(0).values for band in bands
    ]
    figure, [[axes]] = create_panels(1, 1)
    show_source(
        axes, frame, _build_composite([p / (np.linalg.norm(p) or 1) for p in planes]), "Source"
    )
    return figure


def plot_source_draws(
    idata: xr.DataTree, band: str | None = None, image: str | None = None
) -> Figure:
    """Plot eight posterior draws of the source, on one colour scale.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of `sample` or `reconstruct`.
    band : str, optional
        The name of a band; by default the first.
    image : str, optional
        The name of a LensedImage; by default the first.

    Returns
    -------
    matplotlib.figure.Figure
    """
    maps = stored.get_band(idata, band, image)
    figure, rows = create_panels(2, 4)
    for axes, draw in zip(rows.flat, maps["source_draws"], strict=False):
        show_source(axes, maps, draw, "", vmin=0, vmax=1.2 * float(maps["source"].max()))
    return figure


def _show_counts(axes: Any, probabilities: Any, noun: str) -> None:
    axes.bar(probabilities.index, probabilities.values)
    axes.set(xlabel=f"Number of {noun}", ylabel="Probability")
    axes.locator_params("x", integer=True)


def plot_blobs(idata: xr.DataTree, band: str | None = None, image: str | None = None) -> Figure:
    """Plot p(count | data), one draw of a BlobSource, and the images of its six brightest blobs.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of `sample` or `reconstruct`.
    band : str, optional
        The name of a band; by default the first.
    image : str, optional
        The name of a LensedImage; by default the first.

    Returns
    -------
    matplotlib.figure.Figure
    """
    maps, probabilities = (
        stored.get_band(idata, band, image),
        stored.count_probability(idata, image, "source"),
    )
    shown = min(maps.sizes.get("part", 0), 6)
    figure, rows = create_panels(1 + (shown + 1) // 4, 4)
    counts, source, *others = rows.flat
    _show_counts(counts, probabilities, "blobs")
    show_source(source, maps, maps["source_draws"][0], "One draw", vmin=0)
    for i, axes in enumerate(others[:shown]):
        part = maps["part_sources"][i].values
        if part.max() > 0:
            source.contour(
                maps["source_x"], maps["source_y"], part, [part.max() / 2], colors=f"C{i}"
            )
        show_image(axes, maps, maps["part_images"][i], "", vmin=0)
        axes.set_title(f"Blob {i + 1}", color=f"C{i}")
    for axes in others[shown:]:
        axes.remove()
    return figure


def plot_clumps(idata: xr.DataTree, image: str | None = None) -> Figure:
    """Plot p(count | data) of a BlobLens, and the clumps of all draws over the arcs.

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
    system, maps = stored.get_system(idata, image), stored.get_band(idata, None, image)
    figure, [[counts, field]] = create_panels(1, 2)
    _show_counts(counts, stored.count_probability(idata, image, "lens"), "clumps")
    arcs = (maps["model"] - maps["lens_light"]).values
    x, y, radius = system["every_clump"].values.reshape(-1, 3).T
    show_image(field, maps, arcs, "Clumps, sized by Einstein radius", cmap="gray_r")
    field.scatter(
        x, y, 20 * radius / np.nanmax(radius, initial=1e-9), "C3", alpha=0.1, linewidths=0
    )
    return figure


def plot_prior(model: pm.Model | None = None, draws: int = 6, random_seed: Any = None) -> Figure:
    """Plot prior draws of the source, each above the first band's image that it produces.

    Parameters
    ----------
    model : pymc.Model, optional
        By default the current one. Its first LensedImage is drawn, in colour if it has bands.
    draws : int
        The number of sources.
    random_seed : int or numpy.random.Generator, optional

    Returns
    -------
    matplotlib.figure.Figure
    """
    if not (systems := get_lens_systems(pm.modelcontext(model))):
        raise ValueError("plot_prior needs a model with a LensedImage")
    system, axis = systems[0], np.linspace(-1, 1, 100)
    data = [band.data for band in system.bands]
    points = np.reshape(data[0].centre, (2, 1)) + data[0].radius * build_square_grid(axis, axis)
    brightnesses = system.draw_prior_brightnesses()
    tensors = [
        pt.stack([brightness(pt.as_tensor(points)) for brightness in brightnesses]),
        system.draw_image(brightnesses),
    ]
    sources, images = pm.draw(
        system.draw_counts(tensors), max(draws, 2), random_seed=random_seed, mode=INTERPRETED
    )
    units: Floats = np.array([[band.brightness] for band in data])
    figure, rows = create_panels(2 * -(-draws // 6), min(draws, 6))
    figure.set_size_inches(figure.get_size_inches() * [0.6, 0.7])
    first = data[0].image.shape
    for axes in rows.flat:
        axes.set_axis_off()
    for i, (above, below) in enumerate(
        list(zip(rows[::2].flat, rows[1::2].flat, strict=True))[:draws]
    ):
        above.imshow(
            _build_composite((sources[i] / units).reshape(-1, len(axis), len(axis))), origin="lower"
        )
        pixels = images[i].reshape(-1, *images[i].shape[-2:])[0, : first[0], : first[1]]
        below.imshow(np.where(data[0].mask, pixels, np.nan), origin="lower", cmap="magma")
    return figure
