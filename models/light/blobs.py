"""The blobby source of Brewer et al. (2011), with the number of blobs summed out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_lensing.models.band import Band
from pymc_lensing.models.blob_prior import BlobPrior
from pymc_lensing.models.component import Parameter, declare_prior_scale
from pymc_lensing.models.distributions import TruncatedNormal
from pymc_lensing.models.light.parametric import ParametricSource
from pymc_lensing.tensors import Tensor


class BlobSource(BlobPrior, ParametricSource):
    """From 0 to `max_blobs` blobs, each peak exp(-(R / width)^slope), under Brewer's Table 1.

    Parameters
    ----------
    name : str
    max_blobs : int
    count : array (max_blobs + 1,) or distribution, optional
        The prior on the number of blobs, such as pm.Poisson.dist(3). By default uniform.
    **priors : float or tensor
        Of each blob, with shape (max_blobs,) or one value for all: peak in the image's units, width,
        x and y in arcsec, axis_ratio, angle in degrees, and slope. spectrum has shape
        (max_blobs, bands). The hyperparameters are centre_x, centre_y, spread, mean_peak,
        log_peak_sd, mean_width, mean_slope, log_slope_sd, mean_spectrum and log_spectrum_sd.
    """

    blob_keys = ("peak", "width", "x", "y", "axis_ratio", "angle", "slope", "spectrum")
    scatter_keys = ("spread", "log_peak_sd", "log_slope_sd", "log_spectrum_sd")
    mean_keys = ("centre_x", "centre_y", "mean_peak", "mean_width", "mean_slope", "mean_spectrum")

    def __init__(
        self, name: str, max_blobs: int = 10, count: Any = None, **priors: Parameter
    ) -> None:
        super().__init__(name, max_blobs, count, priors)
        self.active_rows = slice(self.count.astype("int64") if max_blobs else 0)
        self.typical_row_count = (max_blobs + 1) // 2

    def _declare_slope(self, name: str) -> Tensor:
        mean, sd = (
            self._declare_scale("mean_slope", 0.1, 10),
            self._declare_scale("log_slope_sd", 0.01, 2),
        )
        limits = {"lower": np.log(0.1), "upper": np.log(10)}
        log = TruncatedNormal(
            f"{self.name}::log_slope", pt.log(mean), sd, **limits, shape=self.max_blobs
        )
        return pm.Deterministic(name, pt.exp(log))

    def _declare_log_shares(self, units: Any) -> list[Tensor]:
        """Each band's brightness over the peak, which is in the first band's units."""
        if len(units) == 1:
            return [0.0]

        def declare_default(name: str) -> Tensor:
            mean = self._declare_once(
                "mean_spectrum", lambda name: pm.LogNormal(name, 0, 3, shape=len(units))
            )
            sd = self._declare_scale("log_spectrum_sd", 0.01, 3)
            return pm.LogNormal(name, pt.log(mean), sd, shape=(self.max_blobs, len(units)))

        shares = pt.special.log_softmax(
            pt.log(self._declare_once("spectrum", declare_default)), axis=-1
        )
        ratios = declare_prior_scale(f"{self.name}::band_units", len(units) * units / units[0])
        return [shares[..., i] + pt.log(ratios[i]) for i in range(len(units))]

    def attach(self, bands: Sequence[Band]) -> None:
        units = np.array([band.arrays.brightness for band in bands])
        if not self.max_blobs:
            self.tables = [pt.zeros((0, 7))] * len(bands)
            return

        def declare_mean_peak(name: str) -> Tensor:
            return self._declare_scale(
                "mean_peak", 1e-3, 1e3, declare_prior_scale(f"{name}_unit", units[0])
            )

        log_peak = pt.log(self._declare_strength("peak", declare_mean_peak))
        slope = self._declare_once("slope", self._declare_slope, (0.1, 10))
        log_width = pt.log(self._declare_size("width"))
        columns = [log_width, slope, *map(self._declare_position, "xy"), *self._declare_shape()]
        shares = self._declare_log_shares(units)
        self.tables = [self._stack_columns(log_peak + share, *columns) for share in shares]
        self.bind(bands[0].data, bands[0].light_centre)

    def build_cumulative_images(self, band: Band, rays: Tensor) -> Tensor:
        """Return a row of fitted pixels for each count, as the running sum of single blobs."""
        images = [
            self.build_image(band, rays, slice(row, row + 1)) for row in range(self.max_blobs)
        ]
        return pt.stack([pt.zeros_like(band.tensors["sigma"]), *images]).cumsum(axis=0)
