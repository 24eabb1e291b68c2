"""The rays that a fit traces, and the index arrays that take them back to the fitted pixels."""

import numpy as np
from scipy import ndimage

from pymc_lensing import ops
from pymc_lensing.data.imaging import Imaging
from pymc_lensing.data.limits import check_size
from pymc_lensing.data.validation import Floats
from pymc_lensing.ops.design_matrix import TILE


class Footprint:
    """Rays through every pixel whose light the PSF carries into the mask, even past the edge.

    `ops.convolution` and `ops.design_matrix` describe `ray_indices`, `pixels` and `tiles`.
    """

    def __init__(self, data: Imaging, oversample: int) -> None:
        check_size(data, oversample)
        self.data, self.oversample, self.per_pixel = data, oversample, oversample**2
        fitted = np.argwhere(data.mask).T
        self.values, self.sigma = data.image[data.mask], data.noise[data.mask]
        corner = fitted.min(axis=1)
        self.pixels = np.ascontiguousarray(fitted - corner[:, None])
        down, across = self.pixels.max(axis=1) // TILE + 1
        indices = np.full((down * TILE[0], across * TILE[1]), -1)
        indices[*self.pixels] = np.arange(len(self.values))

        blocks = indices.reshape(down, TILE[0], across, -1).swapaxes(1, 2).reshape(down, across, -1)
        occupied = (blocks >= 0).any(axis=2)
        self.tiles = np.column_stack([blocks[occupied], np.argwhere(occupied) * TILE])

        margin = np.array(data.psf.shape) // 2
        padded = np.pad(indices >= 0, margin[:, None])
        traced = ndimage.maximum_filter(padded, data.psf.shape, mode="constant")
        self.ray_indices = np.where(traced, np.cumsum(traced).reshape(traced.shape) - 1, -1)
        self._fitted_indices = self.ray_indices[*(self.pixels + margin[:, None])]

        rows, columns = (np.argwhere(traced) + corner - margin).T
        offsets = data.compute_subpixel_offsets(oversample)
        self.rays = (data.to_arcsec(columns, rows)[..., None] + offsets[:, None]).reshape(2, -1)

    def blur(self, brightness: Floats) -> Floats:
        """The fitted pixels, given the surface brightness along each ray."""
        arrays = self.ray_indices, self.pixels, self.data.psf, self.per_pixel
        return np.asarray(ops.blur.evaluate(brightness, *arrays))

    def unblurred(self, brightness: Floats) -> Floats:
        """The same with no PSF."""
        return np.asarray(brightness.reshape(-1, self.per_pixel).mean(axis=1)[self._fitted_indices])

    def share_among_rays(self, values: Floats) -> Floats:
        """Divide each fitted pixel's value among its rays. Rays in the margin get none."""
        shares = np.zeros(self.rays.shape[1] // self.per_pixel)
        shares[self._fitted_indices] = values / self.per_pixel
        return np.repeat(shares, self.per_pixel)

    def unflatten(self, values: Floats, fill: float = np.nan) -> Floats:
        """Images from values of the fitted pixels, which run along the last axis."""
        images = np.full(values.shape[:-1] + self.data.image.shape, fill)
        images[..., self.data.mask] = values
        return images
