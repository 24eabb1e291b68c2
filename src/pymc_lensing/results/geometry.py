"""Shapes, angles, critical curves and magnification."""

from typing import Any

import contourpy
import numpy as np
from scipy import stats
from scipy.interpolate import RegularGridInterpolator

from pymc_lensing.data.validation import Floats


def unwrap_angles(degrees: Floats) -> Floats:
    """Angles that repeat after 180 degrees, unwrapped about a mean that lies from 0 to 180."""
    centre = stats.circmean(degrees, 180, 0)
    return np.asarray((degrees - centre + 90) % 180 + centre - 90)


def build_square_grid(x: Floats, y: Floats) -> Floats:
    return np.stack(np.meshgrid(x, y)).reshape(2, -1)


def _find_critical_lines(x: Floats, y: Floats, rays: Floats) -> tuple[list[Floats], Any]:
    """From rays on a grid: the critical curves, and a function that traces any points."""
    landed = rays.reshape(2, len(y), len(x))
    (xy, xx), (yy, yx) = (np.gradient(component, y, x) for component in landed)
    trace = RegularGridInterpolator((y, x), np.moveaxis(landed, 0, -1), bounds_error=False)
    lines: Any = contourpy.contour_generator(x, y, xx * yy - xy * yx).lines(0.0)
    # Differences across a singular centre draw a small false curve there.
    real = [line for line in lines if np.ptp(line, axis=0).max() > 10 * (x[1] - x[0])]
    return real, lambda points: trace(points[:, ::-1])


def find_critical_curves(x: Floats, y: Floats, rays: Floats) -> tuple[Floats, Floats]:
    """Critical curves and caustics, as (2, n) lines separated by NaN."""
    (lines, trace), gap = _find_critical_lines(x, y, rays), np.full((1, 2), np.nan)
    curves = np.vstack([gap, *(np.vstack([line, gap]) for line in lines)])
    return curves.T, trace(curves).T


def integrate_critical_curve(x: Floats, y: Floats, rays: Floats) -> tuple[float, float]:
    """The radius of a circle with the largest curve's area, and the convergence summed inside it.

    Both are NaN if that curve leaves the grid.
    """
    lines, trace = _find_critical_lines(x, y, rays)
    line = max(lines, key=lambda line: np.ptp(line, axis=0).prod(), default=None)
    if line is None or (line[0] != line[-1]).any():
        return np.nan, np.nan
    middles, normals = (line[1:] + line[:-1]) / 2, np.diff(line, axis=0) @ [[0, -1], [1, 0]]
    area, integral = ((field * normals).sum() / 2 for field in (middles, middles - trace(middles)))
    return float(np.sqrt(abs(area) / np.pi)), float(integral * np.sign(area))


class Aperture:
    """Rings about the source, in its own frame, in which its flux is summed."""

    edges = np.append(0, np.geomspace(0.02, 8, 120))

    def __init__(self) -> None:
        radii = np.sqrt((self.edges[1:] ** 2 + self.edges[:-1] ** 2) / 2)
        turns = (np.arange(72) + 0.618 * np.arange(len(radii))[:, None]) / 72
        points = radii[:, None] * np.exp(2j * np.pi * turns)
        self.points = np.array([points.real.ravel(), points.imag.ravel()])

    def sum_unlensed_flux(self, brightness: Floats) -> Floats:
        """The flux inside each edge, from the brightness at `points`."""
        rings = brightness.reshape(len(self.edges) - 1, -1).mean(axis=1)
        return np.cumsum(rings * np.pi * np.diff(self.edges**2))

    def sum_lensed_flux(self, brightness: Floats, rays: Floats, area: float) -> Floats:
        """The flux that rays of the given area collect from inside each edge."""
        return area * np.cumsum(np.histogram(np.hypot(*rays), self.edges, weights=brightness)[0])

    def find_constrained_ring(self, unlensed: Floats) -> int:
        """The widest ring whose flux, over posterior draws, is nearly as certain as any."""
        mean = unlensed.mean(axis=0)
        usable = (self.edges[1:] >= 1.5) & (mean > 0)
        if not usable.any():
            return int(np.searchsorted(self.edges, 1.5))
        scatter = np.where(usable, unlensed.std(axis=0) / np.where(usable, mean, 1), np.inf)
        return int(np.flatnonzero(scatter <= max(0.03, 1.3 * scatter.min()))[-1])
