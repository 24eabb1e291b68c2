"""The noise of the sky, measured on an image that may have no blank region."""

from typing import NamedTuple

import numpy as np
from astropy.stats import mad_std
from scipy import linalg, ndimage

from pymc_lensing.data.validation import Flags, Floats

_MAX_WIDTH = 512  # pixels of the image that are measured, along each axis
_MAX_LAG = 8  # pixels; drizzling and resampling correlate noise over less
_MIN_PIXEL_COUNT, _AMPLE_PIXEL_COUNT = 60, 1500
_MAX_DETAIL_POWER = 15.0  # times its tenth percentile
_OUTLIER_THRESHOLD = 3.8  # standard deviations
# Standard errors that a correlation must reach to be counted. Once neighbours are known to be
# correlated, a positive value at the next lag is expected.
_LAG_THRESHOLD, _EXPECTED_LAG_THRESHOLD = 2.5, 1.5

# Differences, from the one that rejects the most light to the one that passes the noise at the lowest
# frequency, and so depends least on the form of its correlation.
_NARROW_KERNEL = np.array([1.0, -2, 0, 2, -1])
_MEDIUM_KERNEL = np.array([1.0, 0, -4, 0, 6, 0, -4, 0, 1])
_WIDE_KERNEL = np.array([1.0, 0, 0, -4, 0, 0, 6, 0, 0, -4, 0, 0, 1])
_MAX_NARROW_CORRELATION = 0.22  # at a lag of 2 pixels
_MIN_WIDE_PIXEL_COUNT = 150**2


class SkyNoise(NamedTuple):
    pixel_sigma: float  # the scatter of single pixels
    effective_sigma: float  # of independent pixels whose large sums would scatter as the sky's do
    relative_error: float  # of effective_sigma


def smooth_selected_pixels(image: Floats, selected: Flags, sigma: float) -> Floats:
    """Return the Gaussian-weighted mean of the selected pixels around each pixel."""
    weight = ndimage.gaussian_filter(selected * 1.0, sigma)
    total = ndimage.gaussian_filter(np.where(selected, image, 0), sigma)
    return np.asarray(total / (weight + 1e-9))


def _select_featureless(image: Floats, candidates: Flags) -> Flags:
    """Return those of the `candidates` that hold no detail wider than a few pixels."""
    narrow, wide = (smooth_selected_pixels(image, np.isfinite(image), s) for s in (1.5, 3.0))
    power = smooth_selected_pixels((narrow - wide) ** 2, np.isfinite(image), 1.5)
    tenth, fifth = np.quantile(power[candidates], [0.1, 0.2])
    return np.asarray(candidates & (power <= max(_MAX_DETAIL_POWER * tenth, fifth)))


def _measure_faint_power(image: Floats, differences: Floats) -> float:
    """Return the mean square of the differences on the fainter pixels, where photons add least."""
    is_sky = np.isfinite(differences)
    brightness = smooth_selected_pixels(image, np.isfinite(image), 3.0)[is_sky]
    fraction = np.clip(_AMPLE_PIXEL_COUNT / is_sky.sum(), 0.5, 0.8)
    return float(np.mean(differences[is_sky][brightness <= np.quantile(brightness, fraction)] ** 2))


def _difference_sky(image: Floats, kernel: Floats) -> Floats:
    """Return the differences along y, with NaN wherever light enters them."""
    differences = ndimage.convolve1d(image, kernel, axis=0, mode="constant", cval=np.nan)
    is_finite = np.isfinite(differences + image)
    if is_finite.sum() < _MIN_PIXEL_COUNT:
        return np.full(image.shape, np.nan)
    is_sky = _select_featureless(image, is_finite)
    # An arc or a star is coherent along x, so smoothing finds it below the threshold of one pixel.
    statistics = differences, smooth_selected_pixels(differences, is_finite, 1.5)
    for _ in range(3):
        is_outlier = np.zeros(image.shape, bool)
        for statistic in statistics:
            is_outlier |= abs(statistic) > _OUTLIER_THRESHOLD * mad_std(statistic[is_sky])
        remaining = is_sky & ~ndimage.maximum_filter(is_outlier & is_finite, 3)
        if remaining.sum() >= _MIN_PIXEL_COUNT:
            is_sky = remaining
    return np.where(is_sky, differences, np.nan)


def _measure_autocorrelation(differences: Floats) -> Floats:
    """Return the correlation along x at lags 0 to _MAX_LAG, with 0 past the last significant one."""
    correlation = np.zeros(_MAX_LAG + 1)
    correlation[0] = 1
    for lag in range(1, _MAX_LAG + 1):
        left, right = differences[:, :-lag], differences[:, lag:]
        is_pair = np.isfinite(left + right)
        left, right = left[is_pair], right[is_pair]
        if np.count_nonzero(left) < _MIN_PIXEL_COUNT:
            break
        value = 2 * (left @ right) / (left @ left + right @ right)
        # Bartlett's formula, doubled because the differences are correlated along y.
        variance = 2 * (2 * correlation @ correlation - 1) / is_pair.sum()
        threshold = _LAG_THRESHOLD if lag == 1 or value < 0 else _EXPECTED_LAG_THRESHOLD
        if abs(value) < threshold * np.sqrt(variance):
            break
        correlation[lag] = value
    return correlation


def _crop_and_blank_padding(image: Floats) -> Floats:
    """Return the middle of the finite pixels, with NaN on patches of one constant value."""
    is_finite, half_width = np.isfinite(image), _MAX_WIDTH // 2
    middle = [int(np.median(np.flatnonzero(is_finite.any(axis)))) for axis in (1, 0)]
    image = image[*(slice(max(index - half_width, 0), index + half_width) for index in middle)]
    filled = np.where(np.isfinite(image), image, np.inf)
    is_constant = ndimage.maximum_filter(filled, 3) == ndimage.minimum_filter(filled, 3)
    is_padding = ndimage.maximum_filter(is_constant, 3)
    return np.where(np.isfinite(image) & ~is_padding, image, np.nan)


def measure_sky_noise(image: Floats) -> SkyNoise | None:
    """Measure the noise of the fainter pixels, or return None if too few have any.

    The noise's correlation is taken to be a function of x times one of y, as after drizzling. A
    difference along y then removes smooth light and leaves the correlation along x unchanged, and
    conversely. Pixels that are NaN are ignored.
    """
    if not np.isfinite(image).any():
        return None
    image = _crop_and_blank_padding(image)
    is_large = np.isfinite(image).sum() >= _MIN_WIDE_PIXEL_COUNT
    for kernel in [_WIDE_KERNEL] if is_large else [_NARROW_KERNEL, _MEDIUM_KERNEL]:
        differences = [_difference_sky(image, kernel), _difference_sky(image.T, kernel)]
        pixel_count = min(np.count_nonzero(abs(plane) > 0) for plane in differences)
        if pixel_count < _MIN_PIXEL_COUNT / 4:
            return None
        correlations = np.array([_measure_autocorrelation(plane) for plane in differences])
        if correlations[:, 2].mean() < _MAX_NARROW_CORRELATION:
            break
    variances = []
    for plane, sky, correlation in zip(
        (image, image.T), differences, correlations[::-1], strict=True
    ):
        gain = (
            kernel @ linalg.toeplitz(np.pad(correlation, (0, len(kernel)))[: len(kernel)]) @ kernel
        )
        variances.append(_measure_faint_power(plane, sky) / max(gain, 0.01 * kernel @ kernel))
    pixel_sigma = float(np.sqrt(np.mean(variances)))
    correlation_area = np.maximum(2 * correlations.sum(axis=1) - 1, 1).prod()
    effective_sigma = pixel_sigma * float(np.sqrt(correlation_area))
    return SkyNoise(pixel_sigma, effective_sigma, 2 / float(np.sqrt(pixel_count)))
