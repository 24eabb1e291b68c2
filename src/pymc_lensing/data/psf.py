"""Point-spread functions: made from a width, or put into the one form that the kernels take."""

import numpy as np
from astropy.stats import gaussian_fwhm_to_sigma, mad_std
from numpy.typing import ArrayLike
from scipy import interpolate, ndimage

from pymc_lensing.data.validation import (
    Floats,
    Ints,
    convert_to_2d_array,
    validate_choice,
    validate_positive_number,
)

MAX_PSF_WIDTH = 201  # pixels of the image
MAX_OVERSAMPLED_PSF_WIDTH = 3001  # its own pixels
PSF_KINDS = ("effective", "optical")

_CENTRING_TOLERANCE = 0.015  # pixels
_SCALE_TOLERANCE = 0.005  # a PSF whose pixels match the image's to this fraction is not resampled
_MAX_PHASE_FLUX_RATIO = 1.1  # an effective PSF holds the same flux wherever a star falls in a pixel
_MIN_BACKGROUND_FRACTION = 0.02  # of the PSF's flux
_MIN_FITTED_BACKGROUND_FRACTION = 0.1  # diffraction rings mimic a fainter one on a small kernel


def gaussian_psf(fwhm: float, pixel_scale: float) -> Floats:
    """Return a circular Gaussian PSF, exp(-r^2 / (2 sigma^2)) with sigma = fwhm / sqrt(8 ln 2).

    It is sampled at the pixel centres, so `fwhm` includes the pixel's response.

    Parameters
    ----------
    fwhm : float
        As measured on the image's stars, in arcsec.
    pixel_scale : float
        In arcsec.

    Returns
    -------
    ndarray (n, n)
        It sums to 1, and n = 2 ceil(4 sigma / pixel_scale) + 1 is at most 201.
    """
    scale = validate_positive_number("pixel_scale", pixel_scale, "arcsec")
    width = validate_positive_number("psf_fwhm", fwhm, "arcsec") / scale
    sigma = width * gaussian_fwhm_to_sigma
    half = int(np.ceil(4 * sigma))
    if 2 * half + 1 > MAX_PSF_WIDTH:
        raise ValueError(f"psf_fwhm is {width:.0f} pixels. Is it in arcseconds, like pixel_scale?")
    profile = np.exp(-0.5 * (np.arange(-half, half + 1) / sigma) ** 2)
    return np.asarray(np.outer(profile, profile) / profile.sum() ** 2)


def fwhm_in_pixels(psf: Floats) -> float:
    """The width of a Gaussian with the same peak and flux."""
    return float(np.sqrt(psf.sum() / (2 * np.pi * psf.max())) / gaussian_fwhm_to_sigma)


def rebin(psf: Floats, factor: int) -> Floats:
    """A centred, odd PSF on pixels `factor` times as wide."""
    for _ in range(2):
        offsets = np.arange(len(psf)) - len(psf) // 2
        half = int(np.ceil(offsets[-1] / factor - 0.5))
        distance = np.abs(offsets - factor * np.arange(-half, half + 1)[:, None])
        psf = (np.clip((factor + 1) / 2 - distance, 0, 1) @ psf).T
    return psf


def _rings(psf: Floats) -> Ints:
    rows, columns = (np.abs(np.arange(n) - n // 2) for n in psf.shape)
    return np.asarray(np.maximum(rows[:, None], columns))


def _half_width(light: Floats, lost: float) -> int:
    enclosed = np.cumsum(np.bincount(_rings(light).ravel(), light.ravel()))
    return int(np.argmax(enclosed >= (1 - lost) * enclosed[-1]))


def _crop(psf: Floats, half: int) -> Floats:
    kept = _rings(psf) <= half
    return psf[np.ix_(kept.any(axis=1), kept.any(axis=0))]


def trim(psf: Floats, lost: float) -> Floats:
    """Drop outer rings that hold at most the fraction `lost` of the light, and normalise."""
    kept = _crop(psf, _half_width(np.abs(psf), lost))
    return np.ascontiguousarray(kept / kept.sum())


def core(psf: Floats) -> Floats:
    """The PSF less its wings, which respond to detail with under 2% of its strength."""
    half = max(_half_width(psf**2, 0.02**2), _half_width(np.abs(psf), 0.12))
    return np.ascontiguousarray(_crop(psf, half)) if max(psf.shape) // 2 >= half + 2 else psf


def measure_centre_offset(psf: Floats) -> Floats:
    """Return the row and column of the core's windowed centroid, from the middle of the array."""
    indices = np.indices(psf.shape)
    variance = max(fwhm_in_pixels(psf) * gaussian_fwhm_to_sigma, 1.0) ** 2
    centre = np.array(np.unravel_index(psf.argmax(), psf.shape), float)
    for _ in range(100):
        squared_distance = ((indices - centre[:, None, None]) ** 2).sum(axis=0)
        window = np.exp(-squared_distance / (2 * variance))
        previous, centre = centre, np.array(ndimage.center_of_mass(psf * window))
        if np.abs(centre - previous).max() < 1e-5:
            break
    return np.asarray(centre - (np.array(psf.shape) - 1) / 2)


def _resample(psf: Floats, offset: Floats, spacing: float, width: float) -> Floats:
    """Return an odd array of the flux in squares of side `width`, `spacing` apart.

    The middle square lies at `offset` from the middle of `psf`. All are in pixels of `psf`.
    """
    for shift in offset:
        padded = np.pad(psf, [(5, 5), (0, 0)])
        edges = np.arange(1, len(padded) + 1) - len(padded) / 2
        cumulative = interpolate.make_interp_spline(edges, padded.cumsum(axis=0), k=5)
        half_count = int((len(psf) / 2 + abs(shift)) / spacing)
        centres = shift + spacing * np.arange(-half_count, half_count + 1)
        low, high = (np.clip(centres + side * width / 2, *edges[[0, -1]]) for side in (-1, 1))
        psf = (cumulative(high) - cumulative(low)).T
    return psf


def _can_be_effective(psf: Floats, offset: Floats, oversample: float) -> bool:
    centred, cornered = (
        _resample(psf, offset + phase * oversample, oversample, 1).sum() for phase in (0, 0.5)
    )
    return bool(centred < _MAX_PHASE_FLUX_RATIO * cornered)


def _repair_hot_pixels(psf: Floats) -> tuple[Floats, int]:
    """Replace spikes outside the core that reach half its height, and return their count too."""
    smooth = ndimage.median_filter(psf, 3, mode="mirror")
    contrast, excess = smooth - np.median(smooth), psf - smooth
    # The filter erases a core of one pixel, which then cannot be told from a spike.
    if contrast.max() <= max(5 * mad_std(excess), 1e-6 * excess.max()):
        return psf, 0
    threshold = contrast.max() / 2
    is_hot = (excess > threshold) & ~ndimage.maximum_filter(contrast > threshold, 3)
    return np.where(is_hot, smooth, psf), int(is_hot.sum())


def _fit_background(psf: Floats) -> float:
    """Return the constant of a fit of a constant and Moffat wings to the outer rings' medians."""
    psf = psf[:: 1 + len(psf) // MAX_PSF_WIDTH, :: 1 + len(psf) // MAX_PSF_WIDTH]
    peak = np.unravel_index(psf.argmax(), psf.shape)
    distance = np.hypot(*(np.indices(psf.shape) - np.reshape(peak, (2, 1, 1))))
    fwhm = 2 * np.sqrt(np.count_nonzero(psf > (psf.max() + np.median(psf)) / 2) / np.pi)
    rings = distance.round().astype(int)
    outer_rings = np.unique(rings[rings >= max(min(psf.shape) / 4, 1.25 * fwhm)])
    if len(outer_rings) < 6:
        return 0.0
    radii, levels = (ndimage.median(values, rings, outer_rings) for values in (distance, psf))
    weights = np.sqrt(np.bincount(rings.ravel())[outer_rings])
    profiles = (
        ((radii[0] ** 2 + width**2) / (radii**2 + width**2)) ** power
        for width in fwhm * np.array([0.6, 0.8, 1.0, 1.3])
        for power in np.arange(1, 6, 0.1)
    )
    solutions = (np.polyfit(profile, levels, 1, w=weights, full=True) for profile in profiles)
    (_, constant), *_ = min(solutions, key=lambda solution: solution[1].sum())
    edge = levels[-3:].mean()  # the constant is believed only if it is over half of this
    return float(constant) if constant * edge > edge**2 / 2 else 0.0


def _measure_background(psf: Floats) -> float:
    """Return the level of a flat sky under a star, or 0 if the outskirts fade as wings do."""
    radius = min(psf.shape) // 2
    if radius < 4:
        return 0.0
    rings = _rings(psf)
    middle, outer = (np.median(psf[rings == ring]) for ring in (2 * radius // 3, radius - 1))
    if abs(outer) >= 0.9 * psf.max():
        return 0.0
    is_flat = abs(middle - outer) < 0.2 * abs(outer)
    level = _fit_background(psf) or (outer if is_flat else 0.0)
    min_fraction = (
        _MIN_BACKGROUND_FRACTION if is_flat or outer < 0 else _MIN_FITTED_BACKGROUND_FRACTION
    )
    return float(level) if abs(level) * psf.size > min_fraction * (psf - level).sum() else 0.0


def check_psf_size(shape: tuple[int, ...], oversample: float) -> None:
    limit = int(min(MAX_PSF_WIDTH * oversample, MAX_OVERSAMPLED_PSF_WIDTH))
    if max(shape, default=0) > limit:
        raise ValueError(
            f"psf is {max(shape)} pixels wide, past the limit of {limit}. "
            "If it is oversampled, pass psf_oversample; otherwise crop it"
        )


def prepare_psf(
    psf: ArrayLike, oversample: float = 1, kind: str | None = None
) -> tuple[Floats, list[str]]:
    """Return an odd, centred PSF on the image's pixels that sums to 1, and notes on the changes.

    oversample: the image's pixel scale over the PSF's.
    kind: an "effective" PSF holds the response of the image's pixel already, and is sampled. An
        "optical" one is integrated over that pixel. By default it is effective if it can be.
    """
    validate_choice("psf_kind", kind, None, *PSF_KINDS)
    oversample = validate_positive_number("psf_oversample", oversample)
    check_psf_size(np.shape(psf), oversample)
    kernel, notes = convert_to_2d_array("psf", psf), []
    if not np.isfinite(kernel).all():
        raise ValueError("psf holds NaN or infinite pixels")
    kernel, hot_count = _repair_hot_pixels(kernel)
    if hot_count:
        notes.append(f"Hot pixels of the PSF were replaced by the local median: {hot_count}.")
    if kernel.max() > 0 and (background := _measure_background(kernel)):
        kernel -= background
        notes.append(f"A flat background of {background:.3g} was subtracted from the PSF.")
    if kernel.sum() <= 0:
        raise ValueError(f"psf must have a positive sum, but sums to {kernel.sum():.3g}")

    offset = measure_centre_offset(kernel)
    if not (np.abs(offset) < np.array(kernel.shape) / 2).all():
        raise ValueError("psf has no single core to centre it on")
    spacing, width = oversample, oversample
    if abs(oversample - 1) < _SCALE_TOLERANCE:
        spacing = width = 1
    else:
        if kind is None and not _can_be_effective(kernel, offset, oversample):
            kind = "optical"
        if kind != "optical":
            width = 1
        method = "integrated over each" if kind == "optical" else "sampled at the centre of each"
        notes.append(
            f"The PSF has {oversample:.4g} pixels across one of the image's. "
            f"It was taken as {kind or 'effective'}, and {method} pixel."
        )
    # The nearest whole-pixel shift is exact, so it is preferred where it is within the tolerance.
    parity = (np.array(kernel.shape) - 1) / 2 % 1
    nearest = np.round(offset + parity) - parity
    if np.abs(offset - nearest).max() < _CENTRING_TOLERANCE:
        offset = nearest
    for _ in range(10):  # aliasing moves the centroid of a narrow PSF by other than the shift
        resampled = _resample(kernel, offset, spacing, width)
        residual = measure_centre_offset(resampled)
        if np.abs(residual).max() < _CENTRING_TOLERANCE:
            break
        offset = offset + 0.7 * spacing * residual
    if np.abs(offset).max() > _CENTRING_TOLERANCE * spacing:
        down, across = offset / spacing
        notes.append(f"The PSF was ({across:.2f}, {down:.2f}) pixels off centre, and was shifted.")
    return trim(resampled, lost=1e-6), notes
