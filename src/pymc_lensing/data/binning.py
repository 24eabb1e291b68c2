"""Averages over square blocks of fitted pixels."""

from typing import Any

import numpy as np
from scipy import ndimage

from pymc_lensing.data.validation import Flags, Floats


class Binning:
    """Blocks over the bounding box of `mask`, of which about `max_pixel_count` at most are fitted."""

    def __init__(self, mask: Flags, max_pixel_count: int) -> None:
        self.factor = int(np.ceil(np.sqrt(mask.sum() / max_pixel_count)))
        self._mask, self.box = mask, ndimage.find_objects(mask.astype(int))[0]
        counts = self.sum_blocks(1.0)
        self.usable, self.counts = counts > self.factor**2 / 2, np.maximum(counts, 1)

    def sum_blocks(self, values: Any) -> Floats:
        plane: Floats = np.where(self._mask, values, 0.0)[self.box]
        for axis in (0, 1):
            plane = np.add.reduceat(plane, np.arange(0, plane.shape[axis], self.factor), axis)
        return plane

    def average_blocks(self, plane: Floats) -> Floats:
        return np.asarray(self.sum_blocks(plane) / self.counts)

    def average_rows(self, rows: Floats) -> Floats:
        """Map rows over the fitted pixels to rows over the fitted blocks."""
        plane, averages = np.zeros(self._mask.shape), np.zeros((len(rows), self.usable.sum()))
        for index, row in enumerate(rows):
            plane[self._mask] = row
            averages[index] = self.average_blocks(plane)[self.usable]
        return averages
