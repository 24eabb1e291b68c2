"""Standard deviations from whatever describes an image's noise, checked against its sky."""

import re
from typing import Any, NamedTuple

import numpy as np
from astropy import units
from scipy import ndimage

from pymc_lensing.data.sky import SkyNoise, measure_sky_noise, smooth_selected_pixels
from pymc_lensing.data.validation import (
    Flags,
    Floats,
    convert_quantity,
    convert_to_2d_array,
    validate_choice,
    validate_positive_number,
)

SIGMA_EXPONENTS = {"sigma": 1.0, "variance": 0.5, "weight": -0.5}  # sigma = map ** exponent

_FLAG_RATIO = 1e5  # to the usual sigma: archives flag pixels with a sigma such as 1e8
# Ratios between a noise map and the sky's scatter.
_MAX_MATCHING_RATIO = 1.15
_MIN_SUSPECT_RATIO = 1.35
_MAX_PLAUSIBLE_RATIO = 2.0
_MIN_GROSS_RATIO = 3.0
_MIN_IMPLAUSIBLE_RATIO = 10.0
_MIN_NOISE_PEAK_FRACTION = 0.005  # of pixels. In white noise, 1 in 9 is a local maximum

_UNIT_SPELLINGS = {
    r"\b(electrons?\b|e-|e(?=/))": "electron", r"\b(counts?|cts)\b": "count", r"\badus?\b": "adu",
    r"\bs(ec(onds?)?)?\b": "s", r"\bnanomagg(y|ies)\b": "nanomaggy",
}  # fmt: skip


class NoiseMap(NamedTuple):
    sigma: Floats
    is_given: bool
    notes: list[str]


def find_measured_pixels(sigma: Floats) -> Flags:
    """Return where `sigma` is positive and finite, and is no flag value."""
    is_measured = np.isfinite(sigma) & (sigma > 0)
    if not is_measured.any():
        raise ValueError("noise has no positive, finite pixel")
    return np.asarray(is_measured & (sigma < _FLAG_RATIO * np.percentile(sigma[is_measured], 1)))


def smooth_significance(ratio: Floats, sigma: float, mode: Any = "reflect") -> Floats:
    """Smooth a map of signal to noise by a Gaussian of `sigma` pixels, and keep its noise at 1."""
    return np.asarray(ndimage.gaussian_filter(ratio, sigma, mode=mode) * 2 * np.pi**0.5 * sigma)


def compute_shot_noise(image: Floats, exposure_time: float) -> Floats:
    """From a smoothed image: taken pixel by pixel, it would give low pixels the most weight."""
    light = smooth_selected_pixels(image - np.nanmedian(image), np.isfinite(image), 0.8).clip(0)
    seconds = validate_positive_number("exposure_time", exposure_time, "s")
    return np.asarray(np.sqrt(light / seconds))


def parse_image_unit(text: str) -> Any:
    """Parse a BUNIT, in spellings such as ELECTRONS/S too."""
    for pattern, spelling in _UNIT_SPELLINGS.items():
        text = re.sub(pattern, spelling, text, flags=re.IGNORECASE)
    return units.Unit(text, parse_strict="silent")


def convert_noise_unit(noise: Any, kind: str | None, image_unit: Any) -> Any:
    """Return `noise` as plain numbers that go with an image in `image_unit`."""
    if not isinstance(noise, units.Quantity):
        return noise
    if image_unit is None or isinstance(image_unit, units.UnrecognizedUnit):
        raise ValueError(f"noise has the unit '{noise.unit}', but the image has no known unit")
    return convert_quantity("noise", noise, image_unit ** (1 / SIGMA_EXPONENTS[kind or "sigma"]))


def _convert_to_sigma(values: Floats, kind: str) -> Floats:
    with np.errstate(all="ignore"):
        return np.power(values, SIGMA_EXPONENTS[kind])


def _measure_in_sigmas(image: Floats, sigma: Floats) -> SkyNoise | None:
    """Measure the sky's noise in units of `sigma`."""
    is_usable = find_measured_pixels(sigma) & np.isfinite(image)
    if not is_usable.any():
        return None
    # An unsubtracted sky level, divided by a map that varies, would pass for noise.
    residual = image - np.median(image[is_usable])
    ratio = np.divide(residual, sigma, out=np.full(image.shape, np.nan), where=is_usable)
    return measure_sky_noise(ratio)


def _compute_mismatch(sky: SkyNoise | None) -> float:
    """Return the factor by which a map lies outside the sky's scatter on small to large scales."""
    if sky is None:
        return np.inf
    return max(sky.pixel_sigma, 1 / sky.effective_sigma, 1.0)


def _scale_weights(image: Floats, sigma: Floats) -> tuple[Floats, list[str]]:
    """Scale the sigma of a weight map to the sky, unless it is an inverse variance already."""
    if (sky := _measure_in_sigmas(image, sigma)) is None:
        return sigma, []
    factor = sky.effective_sigma
    if abs(np.log(factor)) < max(np.log(_MAX_MATCHING_RATIO), 3 * sky.relative_error):
        return sigma, []
    note = (
        "The weight map is not the inverse variance of the sky, so it was taken as relative: "
        f"its sigma was multiplied by {factor:.3g}."
    )
    return factor * sigma, [note]


def _is_noise_free(image: Floats) -> bool:
    """Return whether the image has too few local maxima to hold noise, as a simulation may."""
    pixels = np.where(np.isfinite(image), image, 0)
    is_peak = pixels == ndimage.maximum_filter(pixels, 3)
    exceeds_rounding = pixels - ndimage.minimum_filter(pixels, 3) > 1e-7 * np.ptp(pixels)
    peak_count = np.count_nonzero(is_peak & exceeds_rounding)
    return bool(peak_count < _MIN_NOISE_PEAK_FRACTION * np.count_nonzero(pixels))


def _describe_mismatch(sky: SkyNoise) -> str:
    return f"The sky scatters by {sky.effective_sigma:.2g} times the given noise."


def _check_noise_kind(image: Floats, values: Floats, kind: str, is_stated: bool) -> list[str]:
    """Refuse a map that fits the sky only as another kind or as none, and note other mismatches."""
    if (sky := _measure_in_sigmas(image, _convert_to_sigma(values, kind))) is None:
        return []
    tolerance = 1 + 2 * sky.relative_error
    mismatch = _compute_mismatch(sky)
    if mismatch < _MIN_SUSPECT_RATIO * tolerance:
        return []
    is_gross = mismatch > _MIN_GROSS_RATIO
    if (is_stated and not is_gross) or _is_noise_free(image):
        return [_describe_mismatch(sky)]
    remedy = "" if is_stated else f", or to {kind} if the map is right as it is"
    limit = (_MAX_PLAUSIBLE_RATIO if is_gross else _MAX_MATCHING_RATIO) * tolerance
    other_mismatch, other_kind = min(
        (_compute_mismatch(_measure_in_sigmas(image, _convert_to_sigma(values, other))), other)
        for other in SIGMA_EXPONENTS.keys() - {kind}
    )
    if other_mismatch < limit:
        raise ValueError(
            f"noise does not match the scatter of the sky as a {kind} map, but does as a "
            f"{other_kind} map: set noise_kind to {other_kind}{remedy}"
        )
    if not is_stated and mismatch > _MIN_IMPLAUSIBLE_RATIO:
        raise ValueError(
            f"noise misses the scatter of the sky by a factor of {mismatch:.3g}: "
            f"set noise_kind to weight if it is an exposure map{remedy}"
        )
    return [_describe_mismatch(sky)]


def build_noise_map(image: Floats, noise: Any, kind: str | None) -> NoiseMap:
    """Return each pixel's sigma, from a map, a number, or the sky if `noise` is None or all zeros.

    A `kind` of None stands for a sigma that the user has not confirmed as one.
    """
    validate_choice("noise_kind", kind, None, *SIGMA_EXPONENTS)
    if noise is None and kind is not None:
        raise ValueError(f"noise_kind is {kind}, but no noise is given")
    if noise is None or (np.ndim(noise) > 0 and not np.any(noise)):
        if (sky := measure_sky_noise(image)) is None:
            raise ValueError("noise cannot be measured on this image, so it must be given")
        note = f"The noise was measured on the sky: {sky.effective_sigma:.3g}"
        if sky.effective_sigma > sky.pixel_sigma:
            note += f", allowing for correlation. Single pixels scatter by {sky.pixel_sigma:.3g}"
        return NoiseMap(np.full(image.shape, sky.effective_sigma), False, [f"{note}."])

    if is_number := np.ndim(noise) == 0:
        noise = np.full(image.shape, validate_positive_number("noise", noise))
    values = convert_to_2d_array("noise", noise)
    if values.shape != image.shape:
        raise ValueError(f"noise has shape {values.shape}, but image has {image.shape}")
    sigma = _convert_to_sigma(values, kind or "sigma")
    if is_number:
        sky = _measure_in_sigmas(image, sigma) if image.any() else None
        notes = (
            [_describe_mismatch(sky)] if sky and _compute_mismatch(sky) > _MIN_GROSS_RATIO else []
        )
    elif kind == "weight":
        sigma, notes = _scale_weights(image, sigma)
    else:
        notes = _check_noise_kind(image, values, kind or "sigma", kind is not None)
    return NoiseMap(sigma, True, notes)
