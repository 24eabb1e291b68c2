"""A quick, robust fit of the lens galaxies' light, which passes under the arcs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import ndimage, optimize, sparse
from scipy.sparse.linalg import LinearOperator, cg
from threadpoolctl import threadpool_limits

from pymc_lensing.data.gaussians import Basis, Galaxy, ImageRenderer
from pymc_lensing.data.imaging import Imaging
from pymc_lensing.data.noise import smooth_significance
from pymc_lensing.data.psf import core, fwhm_in_pixels, trim
from pymc_lensing.data.validation import Floats, Ints

# Detecting the primary. Search radii are fractions of the fitted region's radius.
_DETECTION_MEDIAN_PIXELS = 3
_DETECTION_SMOOTHING_PIXELS = 1.2
_SKY_PERCENTILE = 25
_MAX_PEAK_OFFSET = 0.35
_PEAK_OFFSET_SCALE = 0.15  # of the Gaussian weight that prefers central peaks
_PEAK_WINDOW_PIXELS = 5
_MIN_PEAK_SIGMAS = 3
_CIRCLE_RADIUS_FWHMS = 1.8  # of the circle on which light must surround the peak
_MIN_CIRCLE_RADIUS_PIXELS = 4
_CIRCLE_LOW_PERCENTILE = 20
_CIRCLE_HIGH_PERCENTILE = 90
_MIN_CIRCLE_UNIFORMITY = 0.25  # the low percentile over the high one
_PEAK_EXCLUSION_RADIANS = 1.2  # on each side of the peak, in the search for rival light
_MAX_RIVAL_FRACTION = 0.5  # of the peak, for other light at the same radius

# Detecting a masked galaxy, from annuli at the inner and outer edges of the mask.
_ANNULUS_WIDTH_PIXELS = 2.5
_OUTER_ANNULUS_INSET_PIXELS = 2.4
_ANNULUS_PERCENTILE = 30
_MIN_INNER_DECLINE_SIGMAS = 0.1
_MIN_TOTAL_DECLINE_SIGMAS = 1.5

# Robust weights.
_INITIAL_TOLERANCE_FRACTION = 0.05  # of the image, added to the noise in quadrature
_TOLERANCE_FRACTION = 0.02  # of the model, likewise
_MAX_RESIDUAL_SIGMAS = 30
_FWHM_TO_SMOOTHING_RATIO = 2.5
_MIN_SMOOTHING_PIXELS = 1.2
_WIDE_SMOOTHING_RATIO = 5
_IGNORED_WIDE_EXCESS_FRACTION = 0.7
_EXCESS_SCALE_SIGMAS = 2.0
_DEFICIT_SCALE_SIGMAS = 8.0
_WEIGHT_EXPONENT = -0.7

# Fitting the Gaussians.
_WIDTH_RATIO = 1.6  # between one Gaussian and the next
_MIN_WIDTH_PIXELS = 0.4
_AMPLITUDE_PRIOR_RATIO = 100  # the prior's sd over the largest absolute pixel value
_ELLIPTICITY_PRIOR_SD = 0.4
_ELLIPTICITY_DIFFERENCE_PRIOR_SD = 0.15
_MAX_ELLIPTICITY_COMPONENT = 0.6
_MAX_CENTRE_SHIFT = 0.1  # as a fraction of the fitted region's radius
_CENTRE_SHIFT_MARGIN_PIXELS = 2
_COARSE_PIXEL_COUNT = 3000
_FINE_PIXEL_COUNT = 14_000
_TRIMMED_PSF_FRACTION = 0.01

# Detecting and fitting a group's other members.
_MIN_MEMBER_SEARCH_PIXELS = 2.5
_MEMBER_BACKGROUND_RATIO = 3  # the background's radius over the search radius
_MIN_BACKGROUND_PIXEL_COUNT = 40
_MEMBER_SMOOTHING_PIXELS = 0.8
_MIN_MEMBER_PEAK_SIGMAS = 2
_MAX_MEMBER_RADIUS = 0.3  # as a fraction of the fitted region's radius
_MIN_MEMBER_RADIUS_PIXELS = 6
_MEMBER_SEPARATION_FRACTION = 0.6  # the fitted radius over the distance to the primary
_MEMBER_CROP_MARGIN_PIXELS = 12
_MEMBER_PIXEL_COUNT = 20_000
_MAX_UNDETECTED_WIDTH_PIXELS = 4
_UNDETECTED_PEAK_RADIUS_PIXELS = 2
_PATCH_WIDTHS = 4.0  # of a member's widest Gaussian, within which its light is drawn

# Fitting departures from the smooth light.
_MIN_DEPARTURE_POWER = 0.05  # squared signal to noise of a member's departure that is kept
_MIN_DEPARTURE_SIGMAS = 0.003  # a smaller value in a pixel is stored as zero
_SKY_PRIOR_SIGMAS = 3
_SOLVER_TOLERANCE = 1e-9
_MAX_SOLVER_ITERATION_COUNT = 60

# Estimating the fractional noise.
_MIN_BRIGHT_SIGMAS = 8
_MIN_BRIGHT_PIXEL_COUNT = 200
_RESIDUAL_WINDOW_PIXELS = 11
_RESIDUAL_SMOOTHING_PIXELS = 1.5
_MIN_NOISE_FRACTION = 0.01
_MAX_NOISE_FRACTION = 0.4
_DEFICIT_PERCENTILE = 2.3
_MIN_DEFICIT_SIGMAS = -3.0  # at that percentile, where noise alone gives -2


def find_galaxy(data: Imaging) -> Floats | None:
    """The peak near the data's centre that has light all round it, as an arc's knot does not."""
    smooth = ndimage.median_filter(np.where(data.mask, data.image, 0), _DETECTION_MEDIAN_PIXELS)
    smooth = ndimage.gaussian_filter(smooth, _DETECTION_SMOOTHING_PIXELS)
    smooth = smooth - np.percentile(data.image[data.mask], _SKY_PERCENTILE)
    distance = np.hypot(*(data.coordinates - np.reshape(data.centre, (2, 1, 1)))) / data.radius
    peaks = (
        data.mask
        & (distance < _MAX_PEAK_OFFSET)
        & (smooth == ndimage.maximum_filter(smooth, _PEAK_WINDOW_PIXELS))
    )
    peaks &= smooth > _MIN_PEAK_SIGMAS * data.noise
    circle_radius = max(_CIRCLE_RADIUS_FWHMS * fwhm_in_pixels(data.psf), _MIN_CIRCLE_RADIUS_PIXELS)
    ring = circle_radius * np.exp(2j * np.pi * np.arange(24) / 24)
    if not peaks.any():
        return None
    row, column = np.argwhere(peaks)[
        np.argmax((smooth * np.exp(-((distance / _PEAK_OFFSET_SCALE) ** 2)))[peaks])
    ]
    peak, middle = complex(column, row), complex(*np.argwhere(distance == distance.min())[0, ::-1])

    def at(places: Any) -> Floats:
        return np.asarray(ndimage.map_coordinates(smooth, [places.imag, places.real], order=1))

    def surrounded(circle: Any) -> bool:
        return bool(
            np.percentile(at(circle), _CIRCLE_LOW_PERCENTILE)
            > _MIN_CIRCLE_UNIFORMITY * np.percentile(at(circle), _CIRCLE_HIGH_PERCENTILE)
            > 0
        )

    angles = np.linspace(_PEAK_EXCLUSION_RADIANS, 2 * np.pi - _PEAK_EXCLUSION_RADIANS, 30)
    others = at(middle + (peak - middle) * np.exp(1j * angles))
    alone = surrounded(peak + 2 * ring) and (
        abs(peak - middle) < 2 * abs(ring[0])
        or others.max() < _MAX_RIVAL_FRACTION * smooth[row, column]
    )
    if not (surrounded(peak + ring) and (abs(peak - middle) < abs(ring[0]) or alone)):
        return None
    top, left = max(row - 1, 0), max(column - 1, 0)
    core = smooth[top : row + 2, left : column + 2]
    down, across = ndimage.center_of_mass(core - core.min())
    return data.to_arcsec(left + across, top + down)


def _fades_outwards(data: Imaging) -> bool:
    """Whether light falls away from the mask's inner edge on all sides, as a hidden galaxy's does."""
    distance = np.hypot(*(data.coordinates[:, data.mask].T - data.centre).T) / data.pixel_scale
    depth, values = distance - distance.min(), data.image[data.mask]
    rings = [
        values[(low <= depth) & (depth < low + _ANNULUS_WIDTH_PIXELS)]
        for low in (0, _ANNULUS_WIDTH_PIXELS, depth.max() - _OUTER_ANNULUS_INSET_PIXELS)
    ]
    if not all(ring.size for ring in rings):
        return False
    first, second, last = (np.percentile(ring, _ANNULUS_PERCENTILE) for ring in rings)
    noise = data.noise_unit
    return bool(
        first > second + _MIN_INNER_DECLINE_SIGMAS * noise
        and first > last + _MIN_TOTAL_DECLINE_SIGMAS * noise
    )


def _robust_weights(data: Imaging, model: Floats, broad: float) -> Floats:
    """One over the tolerated error, tending to zero on patches that stand above the model.

    The fraction `broad` of any wide excess is not counted, as it may be the model's own fault.
    """
    tolerance = np.hypot(data.noise[data.mask], _TOLERANCE_FRACTION * model)
    plane = np.zeros(data.image.shape)
    plane[data.mask] = np.clip(
        (data.image[data.mask] - model) / tolerance, -_MAX_RESIDUAL_SIGMAS, _MAX_RESIDUAL_SIGMAS
    )
    sigma = max(fwhm_in_pixels(data.psf) / _FWHM_TO_SMOOTHING_RATIO, _MIN_SMOOTHING_PIXELS)
    # In the units of the narrow excess.
    wide_excess = smooth_significance(plane, _WIDE_SMOOTHING_RATIO * sigma) / _WIDE_SMOOTHING_RATIO
    excess = (smooth_significance(plane, sigma) - broad * wide_excess)[data.mask]
    return np.asarray(
        (1 + (excess / np.where(excess > 0, _EXCESS_SCALE_SIGMAS, _DEFICIT_SCALE_SIGMAS)) ** 2)
        ** _WEIGHT_EXPONENT
        / tolerance
    )


def _smooth_galaxy(data: Imaging, found: Floats | None) -> Galaxy:
    """Non-negative Gaussians and a flat sky, by least squares that learn to ignore bright patches."""
    start, scale = np.array(data.centre) if found is None else found, data.pixel_scale
    # With no galaxy, the Gaussians would only take light from the arcs.
    present = found is not None or _fades_outwards(data)
    count = int(np.log(data.radius / (_MIN_WIDTH_PIXELS * scale)) / np.log(_WIDTH_RATIO)) + 2
    widths = np.geomspace(_MIN_WIDTH_PIXELS * scale, data.radius, count)

    def solve(renderer: ImageRenderer, shape: Floats, weights: Floats) -> tuple[Galaxy, Floats]:
        centre, basis = start + scale * shape[:2], Basis(widths, *(shape[2::2] + 1j * shape[3::2]))
        values, images = (
            renderer.data.image[renderer.data.mask],
            present * renderer.draw(basis, centre),
        )
        design = np.vstack([images, np.ones(len(values)), -np.ones(len(values))])
        # A Gaussian that the mask all but hides must not explain noise with a huge amplitude.
        ridge = np.eye(len(design)) / (_AMPLITUDE_PRIOR_RATIO * np.abs(values).max())
        system = np.column_stack(
            [np.vstack([(design * weights).T, ridge]), np.pad(values * weights, (0, len(ridge)))]
        )
        reduced = np.linalg.qr(system, mode="r")
        amplitudes = optimize.nnls(reduced[:, :-1], reduced[:, -1], maxiter=1000)[0]
        galaxy = Galaxy(centre, basis, amplitudes[:-2], amplitudes[-2] - amplitudes[-1])
        return galaxy, amplitudes @ design

    def misfit(shape: Floats, renderer: ImageRenderer, weights: Floats) -> Floats:
        version = renderer.data
        residual = (version.image[version.mask] - solve(renderer, shape, weights)[1]) * weights
        # Each octave of radius gets an equal say, or the arcs would set the shape of the core.
        distance = np.hypot(*(version.coordinates[:, version.mask].T - start).T)
        residual /= distance / version.pixel_scale + 2
        prior_sds = [1, 1] + [_ELLIPTICITY_PRIOR_SD] * 4
        difference = (shape[2:4] - shape[4:]) / _ELLIPTICITY_DIFFERENCE_PRIOR_SD
        return np.concatenate([residual, shape / prior_sds, difference])

    max_shift = _MAX_CENTRE_SHIFT * data.radius / scale + _CENTRE_SHIFT_MARGIN_PIXELS
    shape, limits = np.zeros(6), np.array([max_shift] * 2 + [_MAX_ELLIPTICITY_COMPONENT] * 4)
    for version in (
        (data.binned(_COARSE_PIXEL_COUNT), data.binned(_FINE_PIXEL_COUNT)) if present else ()
    ):
        renderer = ImageRenderer(version, trim(version.psf, _TRIMMED_PSF_FRACTION))
        weights = (
            1 / np.hypot(version.noise, _INITIAL_TOLERANCE_FRACTION * version.image)[version.mask]
        )
        for _ in range(2):
            for _ in range(2):
                weights = _robust_weights(version, solve(renderer, shape, weights)[1], broad=1.0)
            shape = optimize.least_squares(
                misfit,
                shape,
                bounds=(-limits, limits),
                args=(renderer, weights),
                max_nfev=5,
                x_scale="jac",
            ).x
    renderer, values = ImageRenderer(data, data.psf), data.image[data.mask]
    weights = 1 / np.hypot(data.noise[data.mask], _INITIAL_TOLERANCE_FRACTION * values)
    for _ in range(4):
        galaxy, smooth = solve(renderer, shape, weights)
        weights = _robust_weights(data, smooth, broad=_IGNORED_WIDE_EXCESS_FRACTION)
    return galaxy


def _peak_near(data: Imaging, place: Floats) -> Floats | None:
    """Where a member's light peaks, if it shows at all."""
    reach = max(_MIN_MEMBER_SEARCH_PIXELS, fwhm_in_pixels(data.psf)) * data.pixel_scale
    distance = np.hypot(*(data.coordinates - place[:, None, None]))
    around = data.mask & (distance < _MEMBER_BACKGROUND_RATIO * reach)
    if (
        not (near := data.mask & (distance < reach)).any()
        or around.sum() < _MIN_BACKGROUND_PIXEL_COUNT
    ):
        return None
    smooth = ndimage.gaussian_filter(np.where(data.mask, data.image, 0), _MEMBER_SMOOTHING_PIXELS)
    peak = np.unravel_index(np.argmax(np.where(near, smooth, -np.inf)), smooth.shape)
    summit = smooth[peak] == ndimage.maximum_filter(smooth, 3)[peak]
    seen = (
        summit
        and smooth[peak] > np.median(smooth[around]) + _MIN_MEMBER_PEAK_SIGMAS * data.noise[peak]
    )
    return data.to_arcsec(peak[1], peak[0]) if seen else None


class _Patch:
    """The fitted pixels that one member's light reaches."""

    def __init__(self, data: Imaging, galaxy: Galaxy) -> None:
        half_width = (
            _PATCH_WIDTHS * galaxy.basis.widths[-1] + len(core(data.psf)) * data.pixel_scale
        )
        crop = data.cropped(galaxy.centre, half_width)
        is_inside = np.zeros(data.image.shape, bool)
        is_inside[data.find_window_of(crop)] = True
        self.indices = np.flatnonzero(is_inside[data.mask])
        self.renderer = ImageRenderer(crop, data.psf) if self.indices.size else None
        self.galaxy, self._sigma = galaxy, crop.noise[crop.mask]
        self.image = galaxy.image(self.renderer) if self.renderer else np.zeros(0)

    def build_departures(self, pixel_count: int) -> Any:
        """Return sparse rows over all `pixel_count` fitted pixels, without what noise hides."""
        rows = (
            self.galaxy.build_perturbation_templates(self.renderer, 3)
            if self.renderer
            else np.zeros((0, 0))
        )
        rows = rows[((rows / self._sigma) ** 2).sum(axis=1) > _MIN_DEPARTURE_POWER]
        local = sparse.csr_array(np.where(abs(rows) > _MIN_DEPARTURE_SIGMAS * self._sigma, rows, 0))
        columns = self.indices[local.indices].astype(np.int32)
        return sparse.csr_array((local.data, columns, local.indptr), (len(rows), pixel_count))


def _fit_members(
    data: Imaging, renderer: ImageRenderer, found: Floats | None
) -> tuple[Galaxy, dict[int, Galaxy], Floats]:
    """Fit the primary, and each other member whose light shows, in turn to what the rest leave.

    Returns the primary, the other members by their row, and the sum of those members' light.
    """
    members: dict[int, Galaxy] = {}
    images: dict[int, tuple[Ints, Floats]] = {}
    others = np.zeros(np.count_nonzero(data.mask))

    def subtract(light: Floats) -> Imaging:
        rest = np.zeros(data.image.shape)
        rest[data.mask] = data.image[data.mask] - light
        return data.with_image(rest)

    primary, scale = _smooth_galaxy(data, found), data.pixel_scale
    # In a crowded group each member gets less room, so that their total area stays bounded.
    max_reach = (
        min(_MAX_MEMBER_RADIUS, max(len(data.galaxies), 1) ** -0.5) * data.radius
        + _MIN_MEMBER_RADIUS_PIXELS * scale
    )
    for _ in range(2 if len(data.galaxies) > 1 else 0):
        primary_image = primary.image(renderer)
        for row, position in enumerate(data.galaxies[1:, :2], 1):
            known = primary_image + others
            if row in images:
                np.subtract.at(known, *images[row])
            rest = subtract(known).cropped(position, max_reach + _MEMBER_CROP_MARGIN_PIXELS * scale)
            if not rest.mask.any() or (peak := _peak_near(rest, position)) is None:
                continue
            reach = np.clip(
                _MEMBER_SEPARATION_FRACTION * np.hypot(*(peak - primary.centre)),
                _MIN_MEMBER_RADIUS_PIXELS * scale,
                max_reach,
            )
            members[row] = _smooth_galaxy(
                rest.annulus(0, reach, tuple(peak)).binned(_MEMBER_PIXEL_COUNT), peak
            )
            patch = _Patch(data, members[row])
            images[row], others = (patch.indices, patch.image), known - primary_image
            others[patch.indices] += patch.image
        primary = _smooth_galaxy(subtract(others), found)
    return primary, members, others


def _fit_departures(blocks: list[Any], residual: Floats, weights: Floats) -> Floats:
    """Return the weighted least-squares sum of dense or sparse rows, under unit normal priors.

    Conjugate gradients, with each block's own inverse as the preconditioner, form no matrix over
    all the members.
    """
    precisions, inverses = weights**2, []
    for rows in blocks:
        gram = sparse.coo_array((rows * precisions) @ rows.T).toarray()
        inverses.append(np.linalg.inv(gram + np.eye(len(gram))))
    stops = np.cumsum([len(inverse) for inverse in inverses])

    def render(amplitudes: Floats) -> Floats:
        parts = zip(np.split(amplitudes, stops[:-1]), blocks, strict=True)
        return np.asarray(sum(part @ rows for part, rows in parts))

    def project(pixels: Floats) -> Floats:
        weighted = pixels * precisions
        return np.concatenate([rows @ weighted for rows in blocks])

    operator = LinearOperator((stops[-1],) * 2, lambda x: x + project(render(x)), dtype=float)
    preconditioner = sparse.block_diag([sparse.coo_array(block) for block in inverses], "csr")
    return render(
        cg(
            operator,
            project(residual),
            M=preconditioner,
            rtol=_SOLVER_TOLERANCE,
            maxiter=_MAX_SOLVER_ITERATION_COUNT,
        )[0]
    )


def _estimate_undetected_member(data: Imaging, galaxy: Floats, rest: Floats) -> Galaxy:
    """The most light that a member could have which shows no peak, as when an arc lies over it."""
    distance = np.hypot(*(data.coordinates[:, data.mask] - galaxy[:2, None])) / data.pixel_scale
    shape = complex(*galaxy[2:])
    widths = data.pixel_scale * np.geomspace(_MIN_WIDTH_PIXELS, _MAX_UNDETECTED_WIDTH_PIXELS, 5)
    brightest = np.max(rest[distance < _UNDETECTED_PEAK_RADIUS_PIXELS], initial=0.0)
    return Galaxy(
        galaxy[:2], Basis(widths, shape, shape), brightest * widths[1] ** 1.5 / widths**1.5, 0.0
    )


@dataclass(frozen=True)
class Foreground:
    """Rows run over the fitted pixels."""

    galaxy: Galaxy
    is_seen: bool
    others: Floats  # the light of a group's other members
    own_departures: Floats
    other_departures: list[Any]  # sparse rows of each other member, then of the sky
    image: Floats  # of it all, with the departures fitted too


@threadpool_limits.wrap(1)  # type: ignore[untyped-decorator]
def fit_galaxy(data: Imaging) -> Foreground:
    found = _peak_near(data, data.galaxies[0, :2]) if len(data.galaxies) else find_galaxy(data)
    renderer, values = ImageRenderer(data, data.psf), data.image[data.mask]
    galaxy, members, others = _fit_members(data, renderer, found)
    smooth = galaxy.image(renderer) + galaxy.sky + others
    for row, given in enumerate(data.galaxies[1:], 1):
        if row not in members:
            members[row] = _estimate_undetected_member(data, given, values - smooth)
    rows = [_Patch(data, member).build_departures(len(values)) for member in members.values()]
    rows.append(sparse.csr_array(np.full((1, len(values)), _SKY_PRIOR_SIGMAS * data.noise_unit)))
    own = galaxy.build_perturbation_templates(renderer)
    weights = _robust_weights(data, smooth, broad=_IGNORED_WIDE_EXCESS_FRACTION)
    for _ in range(6):
        model = smooth + _fit_departures([own, *rows], values - smooth, weights)
        weights = _robust_weights(data, model, broad=0.0)
    image = np.zeros(data.image.shape)
    image[data.mask] = model
    return Foreground(galaxy, found is not None, others, own, rows, image)


def estimate_fractional_noise(data: Imaging, model: Floats) -> float:
    """The fraction of a galaxy's light that acts as noise, as dust lanes and spiral arms do.

    It is judged on the dark patches alone, because arcs make bright ones.
    """
    bright = data.mask & (model > _MIN_BRIGHT_SIGMAS * data.noise)
    residual = np.where(data.mask, data.image - model, 0)
    box = ndimage.find_objects(ndimage.maximum_filter(bright, _RESIDUAL_WINDOW_PIXELS).astype(int))
    for part in box:  # the model passes beneath all patches, so their mean must be taken off
        residual[part] -= ndimage.median_filter(residual[part], _RESIDUAL_WINDOW_PIXELS)
    for fraction in (
        [0.0, *np.geomspace(_MIN_NOISE_FRACTION, _MAX_NOISE_FRACTION, 20)]
        if bright.sum() > _MIN_BRIGHT_PIXEL_COUNT
        else [0.0]
    ):
        ratio = np.divide(
            residual, np.hypot(data.noise, fraction * model), out=0 * residual, where=data.mask
        )
        smooth = smooth_significance(ratio, _RESIDUAL_SMOOTHING_PIXELS)[bright]
        if not smooth.size or np.percentile(smooth, _DEFICIT_PERCENTILE) > _MIN_DEFICIT_SIGMAS:
            break
    return float(fraction)
