"""The size limits of a fit."""

from pymc_lensing.data.imaging import Imaging
from pymc_lensing.data.validation import validate_integer

MAX_PIXELS = 250_000
MAX_RAYS = 16 * MAX_PIXELS


def check_size(data: Imaging, oversample: int) -> None:
    pixels, per_pixel = data.mask.sum(), validate_integer("oversample", oversample, 1, 16) ** 2
    if pixels > min(MAX_PIXELS, MAX_RAYS // per_pixel):
        raise ValueError(
            f"{pixels:,} pixels with oversample {oversample} are past the limits of "
            f"{MAX_PIXELS:,} fitted pixels and {MAX_RAYS:,} rays. Choose fewer with an annulus "
            "or a mask, or bin the image"
        )
