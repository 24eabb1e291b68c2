"""Choosing the pixels to fit: the lens's centre, its arcs, and what is in the way."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from photutils.segmentation import detect_sources
from photutils.utils import NoDetectionsWarning
from scipy import ndimage

from pymc_lensing.data.galaxy import find_galaxy, fit_galaxy
from pymc_lensing.data.imaging import Imaging
from pymc_lensing.data.members import convert_to_ellipticities, read_members
from pymc_lensing.data.psf import fwhm_in_pixels
from pymc_lensing.data.validation import Flags, Floats, Ints, validate_point

# Detecting cosmic rays.
_BACKGROUND_PERCENTILE = 25
_BACKGROUND_WINDOW_PIXELS = 7
_MIN_PSF_MEDIAN_FRACTION = 1e-3  # of its peak, which bounds the PSF's sharpness
_MAX_SHARPNESS_RATIO = 2  # to the PSF's
_MIN_COSMIC_RAY_SIGMAS = 7

# Finding the ring. Coverage is the fraction of a circle that holds significant light.
_SEARCH_RADIUS_PIXELS = 260
_CROP_RATIO = 1.5  # the crop's half width over the search radius
_MIN_RING_FWHMS = 2
_MIN_RING_PIXELS = 4
_MIN_GROUP_RING_PIXELS = 15
_MIN_GROUP_RING_FRACTION = 0.3  # of the field's radius; the smaller of the two limits applies
_MAX_RING_FRACTION = 0.9  # of the field's radius
_RADIUS_STEP_RATIO = 1.07
_LOG_RADIUS_STEP = 0.0677  # ln(_RADIUS_STEP_RATIO), rounded
_INTERIOR_STEP_COUNT = 14  # from a ring to the interior circle that it is compared with
_INTERIOR_COVERAGE_WEIGHT = 0.7
_COVERAGE_ONSET_SIGMAS = 3
_COVERAGE_RAMP_SIGMAS = 8  # above the onset, at which a point counts in full

# Segmenting the light. Radii are in units of the ring's.
_DETECTION_SIGMAS = 4.0  # after smoothing
_CORE_DETECTION_RATIO = 3  # to _DETECTION_SIGMAS
_MIN_SEGMENT_PIXEL_COUNT = 5
_MIN_DETACHED_CORE_RADIUS = 1.35
_MIN_AVERAGED_RADIUS = 0.75  # of the light that refines the ring's radius
_MAX_AVERAGED_RADIUS = 1.5
_MIN_ON_RING_RADIUS = 0.8
_MAX_ON_RING_RADIUS = 1.25

# Classifying segments as images or neighbours. Radii are in units of the ring's.
_MIN_UNBROKEN_COVERAGE = 0.4
_MIN_COMPLETE_COVERAGE = 0.6  # below it, any interior segment may be a counter-image
_MIN_LOPSIDED_CENTROID_RADIUS = 0.15
_MIN_TANGENTIAL_ELLIPTICITY = 0.35  # of a segment's second moments
_MAX_OPPOSITE_COSINE = -0.75  # of the angle between a segment and the ring's centroid
_MAX_IMAGE_RADIUS = 5.0  # the ring may be that of a double's inner image
_MAX_BROKEN_RING_IMAGE_RADIUS = 3.5
_MAX_WHOLE_RING_IMAGE_RADIUS = 1.6
_MIN_IMAGE_FLUX_FRACTION = 0.15  # of the ring's summed significance
_POSITION_TOLERANCE_PIXELS = 2  # between a segment and an image position that the user gave
_MIN_ON_RING_FRACTION = 0.1  # of a segment's pixels
_MIN_COUNTER_IMAGE_RADIUS = 0.5
_NEIGHBOUR_DETECTION_RATIO = 2  # to _DETECTION_SIGMAS

# Building the mask. Radii are in units of the ring's, and FWHMs are those of the wider PSF.
_LARGE_RING_PIXELS = 60  # the mask includes faint light to this radius; beyond it, only the arcs
_ARC_EXTENT_PERCENTILE = 99
_MIN_OUTER_RADIUS = 1.5
_OUTER_MARGIN_FWHMS = 3
_MIN_INNER_RADIUS = 0.2
_MAX_INNER_RADIUS = 0.4
_INNER_RADIUS_FWHMS = 1.5
_SEGMENT_MARGIN_FWHMS = 2
_LARGE_RING_INNER_RADIUS = 0.85
_LARGE_RING_OUTER_RADIUS = 1.15
_LARGE_RING_ARC_MARGIN = 0.08
_MIN_INCLUDED_ARC_FRACTION = 0.25  # of the arcs' pixels, in a user's mask


def cosmic_rays(data: Imaging) -> Flags:
    """Pixels that stand above their neighbours by more than the PSF allows."""
    image = np.where(data.usable, data.image, 0)
    around = ndimage.median_filter(image, 3)
    base = ndimage.percentile_filter(image, _BACKGROUND_PERCENTILE, _BACKGROUND_WINDOW_PIXELS)
    kernel = np.pad(data.psf, 1)
    sharpest = kernel.max() / max(
        ndimage.median_filter(kernel, 3).max(), _MIN_PSF_MEDIAN_FRACTION * kernel.max()
    )
    allowed = _MAX_SHARPNESS_RATIO * sharpest * (np.clip(around - base, 0, None) + data.noise)
    return np.asarray(
        data.usable
        & (image - base > allowed)
        & (image - around > _MIN_COSMIC_RAY_SIGMAS * data.noise)
    )


@dataclass(frozen=True)
class Arcs:
    """The lensed light in one band, as far as its shape alone can tell."""

    data: Imaging
    centre: Floats
    has_galaxy: bool
    radius: float
    images: Flags
    neighbours: Flags
    strength: float


def _measure_ring(data: Imaging, significance: Floats, centre: Floats) -> tuple[float, float]:
    """The radius at which significant light wraps furthest round the centre, and how far."""
    least = max(_MIN_RING_FWHMS * fwhm_in_pixels(data.psf), _MIN_RING_PIXELS) * data.pixel_scale
    if len(data.galaxies) > 1:  # blended haloes leave light round the centre, which is no ring
        least = max(
            least,
            min(_MIN_GROUP_RING_PIXELS * data.pixel_scale, _MIN_GROUP_RING_FRACTION * data.radius),
        )
    radii = least * _RADIUS_STEP_RATIO ** np.arange(
        -_INTERIOR_STEP_COUNT,
        1 + max(np.log(_MAX_RING_FRACTION * data.radius / least) / _LOG_RADIUS_STEP, 0),
    )
    turns = np.exp(2j * np.pi * np.arange(360) / 360)
    z = complex(*centre) + radii[:, None] * turns
    blurred = data.sampled(ndimage.maximum_filter(significance, 2), np.array([z.real, z.imag]), 0.0)
    lit = np.clip((blurred - _COVERAGE_ONSET_SIGMAS) / _COVERAGE_RAMP_SIGMAS, 0, 1)
    lit = ndimage.maximum_filter1d(lit, 3, axis=0).mean(axis=1)
    # What the galaxy's fit leaves at its centre wraps round it too, but has no hole.
    contrast = ndimage.uniform_filter1d(
        lit[_INTERIOR_STEP_COUNT:] - _INTERIOR_COVERAGE_WEIGHT * lit[:-_INTERIOR_STEP_COUNT], 3
    )
    best = int(np.argmax(contrast))
    return float(radii[_INTERIOR_STEP_COUNT + best]), float(lit[_INTERIOR_STEP_COUNT + best])


def _label_segments(significance: Floats, threshold: float, min_pixel_count: int) -> Ints:
    """Label each connected patch above `threshold`, with 0 elsewhere."""
    with warnings.catch_warnings(action="ignore", category=NoDetectionsWarning):
        found = detect_sources(significance, threshold, min_pixel_count)
    return np.zeros(significance.shape, int) if found is None else np.asarray(found.data)


def _label_image_regions(significance: Floats, radii: Floats, least: int) -> Ints:
    """Labelled patches of light. A bright one beyond the ring is cut from arcs that it touches."""
    labels = _label_segments(significance, _DETECTION_SIGMAS, least)
    cores = _label_segments(significance, _CORE_DETECTION_RATIO * _DETECTION_SIGMAS, least)
    if not cores.any():
        return labels
    nearest = tuple(ndimage.distance_transform_edt(cores == 0, return_indices=True)[1])
    beyond = np.append(
        False, ndimage.minimum(radii, cores, np.arange(cores.max()) + 1) > _MIN_DETACHED_CORE_RADIUS
    )
    cut = beyond[cores[nearest]] & (labels[nearest] == labels) & (labels > 0)
    merged = np.where(cut, labels.max() + cores[nearest], labels)
    return np.asarray(np.searchsorted(np.union1d(0, merged), merged))


def find_arcs(data: Imaging, lens_light: bool = True, at: Any = None) -> Arcs:
    field = data.annulus(
        0, _SEARCH_RADIUS_PIXELS * data.pixel_scale, data.centre if at is None else at
    ).standardise()
    found = find_galaxy(field) if lens_light else None
    centre = np.array(field.centre) if found is None or at is not None else found
    if lens_light:
        field = field.with_foreground(fit_galaxy(field).image)
    significance, offsets = field.significance(), data.coordinates - centre[:, None, None]
    radius, coverage = _measure_ring(field, significance, centre)
    z = offsets[0] + 1j * offsets[1]
    near = (
        (abs(z) > _MIN_AVERAGED_RADIUS * radius)
        & (abs(z) < _MAX_AVERAGED_RADIUS * radius)
        & (significance > _DETECTION_SIGMAS)
    )
    if near.any():  # a bright ring wraps fully round at its inner edge already
        radius = float(np.average(abs(z[near]), weights=significance[near]))
    if len(data.positions):
        radius = float(np.hypot(*(data.positions - centre).T).mean())
    labels = _label_image_regions(
        significance,
        abs(z) / radius,
        max(int(fwhm_in_pixels(data.psf) ** 2), _MIN_SEGMENT_PIXEL_COUNT),
    )
    on_ring = (abs(z) > _MIN_ON_RING_RADIUS * radius) & (abs(z) < _MAX_ON_RING_RADIUS * radius)
    weights = np.clip(significance, 0, None) * (labels > 0)
    power, heading = (weights * on_ring).sum(), (weights * on_ring * z).sum()
    # Light that lies mostly to one side of the lens must have another image, on the far side.
    broken = coverage < _MIN_UNBROKEN_COVERAGE
    lopsided = broken or abs(heading) > _MIN_LOPSIDED_CENTROID_RADIUS * power * radius
    images, neighbours = np.zeros((2, *labels.shape), bool)
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        inside = labels[box] == label
        places, light = z[box][inside], weights[box][inside]
        middle = np.average(places, weights=light)
        spread = places - middle
        stretch = -(light @ spread**2 * np.exp(-2j * np.angle(middle))).real
        tangential = stretch > _MIN_TANGENTIAL_ELLIPTICITY * light @ abs(spread) ** 2
        opposite = lopsided and np.cos(np.angle(middle) - np.angle(heading)) < _MAX_OPPOSITE_COSINE
        # A whole ring has no far image.
        reach = (
            _MAX_IMAGE_RADIUS
            if opposite and tangential
            else _MAX_BROKEN_RING_IMAGE_RADIUS
            if broken or opposite
            else _MAX_WHOLE_RING_IMAGE_RADIUS
        )
        rival = light.sum() > _MIN_IMAGE_FLUX_FRACTION * power and abs(middle) < reach * radius
        marked = any(
            abs(places - complex(*(spot - centre))).min()
            < _POSITION_TOLERANCE_PIXELS * data.pixel_scale
            for spot in data.positions
        )
        lensed = (
            on_ring[box][inside].mean() > _MIN_ON_RING_FRACTION
            or (rival and (tangential or opposite))
            or marked
        )
        # Inside a broken ring, even a faint round patch may be a counter-image.
        doubtful = abs(middle) < radius and (
            coverage < _MIN_COMPLETE_COVERAGE
            or tangential
            or abs(middle) > _MIN_COUNTER_IMAGE_RADIUS * radius
        )
        if lensed or (
            light.max() > _NEIGHBOUR_DETECTION_RATIO * _DETECTION_SIGMAS and not doubtful
        ):
            (images if lensed else neighbours)[box] |= inside
    return Arcs(field, centre, found is not None, radius, images, neighbours, float(power))


def _transfer(flags: Flags, arcs: Arcs, band: Imaging, grow: float) -> Flags:
    """Flags of the arcs' band on another band's pixels, grown by `grow` arcseconds."""
    if not flags.any():
        return np.zeros(band.image.shape, bool)
    distance = ndimage.distance_transform_edt(~flags) * arcs.data.pixel_scale
    return arcs.data.sampled(distance, band.coordinates, 1e9) <= grow


def _masked(band: Imaging, arcs: Arcs, hits: Flags) -> Imaging:
    seeing = max(fwhm_in_pixels(d.psf) * d.pixel_scale for d in (band, arcs.data))
    distance = np.hypot(*(arcs.data.coordinates - arcs.centre[:, None, None]))
    reach = (
        np.percentile(distance[arcs.images], _ARC_EXTENT_PERCENTILE) if arcs.images.any() else 0.0
    )
    outer = (
        max(
            _MIN_OUTER_RADIUS * arcs.radius,
            min(reach, _MAX_IMAGE_RADIUS * arcs.radius, _LARGE_RING_PIXELS * arcs.data.pixel_scale),
        )
        + _OUTER_MARGIN_FWHMS * seeing
    )
    # The galaxy's core holds no image that could be told from its own residuals.
    inner = (
        min(
            max(_MIN_INNER_RADIUS * arcs.radius, _INNER_RADIUS_FWHMS * seeing),
            _MAX_INNER_RADIUS * arcs.radius,
        )
        * arcs.has_galaxy
    )
    chosen = band.annulus(inner, outer, tuple(arcs.centre))
    near_arcs = _transfer(arcs.images, arcs, band, _SEGMENT_MARGIN_FWHMS * seeing)
    neighbours = _transfer(arcs.neighbours, arcs, band, _SEGMENT_MARGIN_FWHMS * seeing)
    neighbours &= chosen.region & ~_transfer(arcs.images, arcs, band, 0.0)
    text = (
        f'The mask was chosen for arcs {arcs.radius:.2f}" from ({arcs.centre[0]:.2f}", '
        f'{arcs.centre[1]:.2f}"): from {inner:.2f}" to {outer:.2f}"'
    )
    keep = ~neighbours
    if arcs.radius > _LARGE_RING_PIXELS * arcs.data.pixel_scale:
        ring = band.annulus(
            _LARGE_RING_INNER_RADIUS * arcs.radius,
            _LARGE_RING_OUTER_RADIUS * arcs.radius,
            tuple(arcs.centre),
        )
        keep &= (
            ring.region
            | near_arcs
            | _transfer(arcs.images, arcs, band, _LARGE_RING_ARC_MARGIN * arcs.radius)
        )
        text += ", close to the arcs"
    text += f", less {ndimage.label(neighbours)[1]} neighbours and {(hits & chosen.region).sum()} cosmic-ray pixels."
    disc = band.annulus(0, outer, tuple(arcs.centre)).region & ~(neighbours & chosen.region)
    return chosen.masked(keep).with_surroundings(disc).noted(text)


def _crop_to_search(data: Imaging, centre: Any, pixel_scale: float) -> Imaging:
    """Return the pixels that the mask of the largest ring could reach."""
    centre = data.centre if centre is None else centre
    if np.abs(np.subtract(centre, data.centre)).max() > data.radius:
        raise ValueError(f"centre {centre} lies off the image: it is in arcsec from the middle")
    return data.cropped(centre, _CROP_RATIO * _SEARCH_RADIUS_PIXELS * pixel_scale)


def auto_mask[T: (Imaging, Mapping[str, Imaging])](
    data: T, lens_light: bool = True, centre: Any = None, members: Any = None
) -> T:
    """Select the pixels around the arcs, excluding neighbours and cosmic rays.

    Parameters
    ----------
    data : Imaging or dict of str to Imaging
        With several bands, the one with the most significant arcs decides for all.
    lens_light : bool
        False if the image contains no lens galaxy.
    centre : (float, float), optional
        x and y of the lens, in arcsec. By default the first of `members`, or else the galaxy that
        is detected near `data.centre`, or else `data.centre`.
    members : path, table or array, optional
        A Group's table, as for `read_members`. Its galaxies count as neither arcs nor neighbours.

    Returns
    -------
    Imaging or dict of str to Imaging
        Copies with the new mask, which their `notes` describe.
    """
    given = dict(data) if isinstance(data, Mapping) else {"": data}
    reference = next(iter(given.values()))
    whole = {name: band.aligned_to(reference) for name, band in given.items()}
    centre = None if centre is None else validate_point("centre", centre)
    if members is not None:
        known = convert_to_ellipticities(read_members(members, reference))
        whole = {name: band.with_galaxies(known) for name, band in whole.items()}
        centre = known[0, :2] if centre is None else centre
    pixel_scale = max(band.pixel_scale for band in whole.values())
    bands = {name: _crop_to_search(band, centre, pixel_scale) for name, band in whole.items()}
    hits = {name: cosmic_rays(band) for name, band in bands.items()}
    bands = {name: band.flagged(hits[name]) for name, band in bands.items()}
    arcs = max(
        (find_arcs(band, lens_light, centre) for band in bands.values()), key=lambda a: a.strength
    )
    chosen = {
        name: whole[name].with_selection_of(_masked(band, arcs, hits[name]))
        for name, band in bands.items()
    }
    return cast(T, chosen if isinstance(data, Mapping) else chosen[""])


def leaves_out_the_arcs(data: Imaging, mask: Flags) -> bool:
    crop = _crop_to_search(data, None, data.pixel_scale)
    arcs = find_arcs(crop)
    return bool(
        arcs.images.any()
        and mask[data.find_window_of(crop)][arcs.images].mean() < _MIN_INCLUDED_ARC_FRACTION
    )
