"""Single panels of the image and source planes, in arcseconds."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Affine2D
from scipy import ndimage


def create_panels(rows: int, columns: int) -> tuple[Figure, Any]:
    size = 3.5 * columns, 3.0 * rows
    return plt.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False)


def add_label(axes: Axes, text: str) -> None:
    if text:
        box = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8}
        axes.text(0.04, 0.96, text, va="top", transform=axes.transAxes, bbox=box, parse_math=False)


def _format_axes(axes: Axes, picture: Any, title: str, x: Any, y: Any) -> None:
    """Show the square that holds all of x and y."""
    half = max(np.ptp(x), np.ptp(y)) / 2
    xlim, ylim = ((v.min() + v.max()) / 2 + np.array([-half, half]) for v in (x, y))
    axes.set(title=title, xlim=xlim, ylim=ylim, xlabel='x (")', ylabel='y (")', aspect="equal")
    if np.ndim(picture.get_array()) == 2:
        axes.figure.colorbar(picture, cax=axes.inset_axes((1.03, 0, 0.05, 1)))


def show_image(axes: Axes, band: xr.Dataset, values: Any, title: str, **style: Any) -> None:
    mask, placement = band["mask"].values, band["placement"].values
    shown = np.array(values, dtype=float)
    shown[~mask] = np.nan
    to_sky = Affine2D(np.vstack([placement, [0, 0, 1]]))
    style = {"cmap": "magma", "interpolation": "nearest", **style}
    picture = axes.imshow(shown, origin="lower", transform=to_sky + axes.transData, **style)
    rows, columns = np.nonzero(mask)
    corners = [
        (c, r)
        for c in (columns.min() - 1, columns.max() + 1)
        for r in (rows.min() - 1, rows.max() + 1)
    ]
    axes.set_facecolor("0.9")
    _format_axes(axes, picture, title, *to_sky.transform(corners).T)


def show_source(axes: Axes, band: xr.Dataset, values: Any, title: str, **style: Any) -> None:
    """Zoomed to the significant light."""
    x, y, source = (band[key].values for key in ("source_x", "source_y", "source"))
    picture = axes.imshow(
        values, origin="lower", extent=(x[0], x[-1], y[0], y[-1]), **{"cmap": "magma", **style}
    )
    is_significant = (source > 3 * band["source_error"].values) & (source > 0.05 * source.max())
    is_significant[len(y) // 2, len(x) // 2] = True
    rows, columns = np.nonzero(ndimage.maximum_filter(is_significant, len(x) // 4))
    axes.set_facecolor("black")
    _format_axes(axes, picture, title, x[columns], y[rows])
