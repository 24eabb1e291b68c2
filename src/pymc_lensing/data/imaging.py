"""One band's image, with all that is needed to model it."""

import copy
from typing import Any, Self

import numpy as np
from astropy.wcs import WCS
from astropy.wcs.utils import pixel_to_pixel
from numpy.typing import ArrayLike
from scipy import ndimage

from pymc_lensing.data.astrometry import (
    compute_pixel_scale,
    compute_pixel_shape,
    compute_sky_jacobian,
    validate_wcs,
)
from pymc_lensing.data.binning import Binning
from pymc_lensing.data.noise import (
    build_noise_map,
    convert_noise_unit,
    find_measured_pixels,
    smooth_significance,
)
from pymc_lensing.data.psf import core, fwhm_in_pixels, prepare_psf, rebin, trim
from pymc_lensing.data.validation import (
    Flags,
    Floats,
    convert_quantity,
    convert_to_2d_array,
    validate_point,
    validate_positive_number,
)

MIN_PIXELS = 16
MAX_UNCROPPED_PIXELS = 256**2
_FOREGROUND_ERROR = 0.04
# Coarse enough that a unit conversion in float32 seldom changes a level. It adds 0.13% to the variance.
_IMAGE_LEVELS_PER_SIGMA, _NOISE_LEVELS_PER_OCTAVE = 8, 16
_PLANES = ("image", "noise", "usable", "region", "foreground", "_surroundings")


class Imaging:
    """One band's image with its noise, its PSF and the pixels to fit.

    Coordinates are in arcsec from the centre of the array: x increases with the column and y
    with the row. Pixels whose value or noise is unusable are excluded.

    Parameters
    ----------
    image : array (rows, columns)
        In any linear unit. Surface brightnesses are in this unit, per pixel.
    noise : float, array (rows, columns) or None
        Each pixel's standard deviation, unless `noise_kind` differs. If it is None or a map of
        zeros, it is measured on the sky.
    psf : 2-D array
        It is centred, resampled to the image's pixels and normalised to a sum of 1.
    pixel_scale : float, optional
        In arcsec; by default from `wcs`.
    mask : bool array (rows, columns), optional
        True for the pixels to fit, at least 16; by default all.
    wcs : astropy.wcs.WCS, optional
        It aligns bands, and defines position angles and the coordinates of exported maps.
    psf_oversample : float
        The image's pixel scale over the PSF's.
    psf_kind : {"effective", "optical"}, optional
        An effective PSF includes the response of the image's pixel, and is sampled. An optical one
        is integrated over that pixel. By default an oversampled PSF is effective if it can be.
    noise_kind : {"sigma", "variance", "weight"}, optional
        By default sigma. A map is validated against the sky's scatter. A weight is an inverse
        variance, and a weight map that does not match the sky is rescaled to it.

    Attributes
    ----------
    image, noise : ndarray (rows, columns)
        `noise` is always a standard deviation.
    mask : bool ndarray (rows, columns)
        The fitted pixels.
    coordinates : ndarray (2, rows, columns)
        x and y of every pixel, in arcsec.
    centre : (float, float)
        The expected x and y of the lens, in arcsec.
    excluded : int
        The number of selected pixels that are unusable.
    notes : list of str
        The choices that were made automatically.
    """

    def __init__(
        self,
        image: ArrayLike,
        noise: ArrayLike | None,
        psf: ArrayLike,
        pixel_scale: float | None = None,
        *,
        mask: ArrayLike | None = None,
        wcs: WCS | None = None,
        psf_oversample: float = 1,
        psf_kind: str | None = None,
        noise_kind: str | None = None,
    ) -> None:
        self.image = convert_to_2d_array("image", image)
        self.wcs, self.notes = validate_wcs(wcs)
        middle = (np.array(self.image.shape[::-1]) - 1) / 2
        if pixel_scale is None:
            pixel_scale = compute_pixel_scale(self.wcs, middle)
        self.pixel_scale = validate_positive_number("pixel_scale", pixel_scale, "arcsec")
        if (
            self.wcs
            and abs((stated := compute_pixel_scale(self.wcs, middle)) / self.pixel_scale - 1) > 0.01
        ):
            self.notes.append(
                f'pixel_scale {self.pixel_scale:.4g}" overrides {stated:.4g}" in the WCS.'
            )
        matrix = self.pixel_scale * compute_pixel_shape(self.wcs, middle)
        # Maps (column, row, 1) to arcseconds.
        self.placement: Floats = np.column_stack([matrix, -matrix @ middle])
        # Of the image as it was read: its shape, and the row and column at which this one starts.
        self.uncropped_shape, self.crop_origin = self.image.shape, (0, 0)

        self.psf, psf_notes = prepare_psf(psf, psf_oversample, psf_kind)
        if fwhm_in_pixels(self.psf) > min(self.image.shape) / 2:
            raise ValueError(
                "psf is over half as wide as the image. If it is oversampled, pass psf_oversample"
            )
        noise = convert_noise_unit(noise, noise_kind, getattr(image, "unit", None))
        self.noise, self.noise_is_given, noise_notes = build_noise_map(
            self.image, noise, noise_kind
        )
        self.notes += psf_notes + noise_notes
        self.usable: Flags = find_measured_pixels(self.noise) & np.isfinite(self.image)
        self.positions: Floats = np.zeros((0, 2))
        self.region: Flags = np.ones(self.image.shape, bool)
        self.foreground: Floats = np.zeros(self.image.shape)
        self.galaxies: Floats = np.zeros((0, 4))  # x, y, e1 and e2 of a group's members
        self._surroundings: Flags = np.zeros(self.image.shape, bool)
        self.centre: tuple[float, float] = (0.0, 0.0)
        self._choose(self.region if mask is None else mask)

    def __repr__(self) -> str:
        height, width = self.image.shape
        return (
            f'Imaging({width} x {height} pixels of {self.pixel_scale:.4g}", '
            f"{self.mask.sum()} fitted, PSF {self.psf.shape[1]} x {self.psf.shape[0]})"
        )

    def _like_image(self, name: str, array: ArrayLike) -> Floats:
        plane = convert_to_2d_array(name, array)
        if plane.shape != self.image.shape:
            raise ValueError(f"{name} has shape {plane.shape}, but image has {self.image.shape}")
        return plane

    def _choose(self, mask: ArrayLike, name: str = "mask") -> None:
        flags = self._like_image(name, mask)
        if not np.isin(flags, (0, 1)).all():
            raise ValueError(f"{name} must hold only true and false, or 1 and 0")
        self.region = self.region & (flags == 1)
        if self.mask.sum() < MIN_PIXELS:
            raise ValueError(
                f"{name} leaves {self.mask.sum()} usable pixels of an image "
                f'{self.image.shape[1] * self.pixel_scale:.3g}" wide; a fit needs {MIN_PIXELS}'
            )
        x, y = self._compute_region_coordinates()
        self.centre = float(x.min() + x.max()) / 2, float(y.min() + y.max()) / 2

    def _compute_region_coordinates(self) -> Floats:
        rows, columns = np.nonzero(self.region)
        return self.to_arcsec(columns, rows)

    def _with(self, **changes: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    @property
    def mask(self) -> Flags:
        """The pixels that are fitted."""
        return self.region & self.usable

    @property
    def excluded(self) -> int:
        """How many of the chosen pixels are left out as unusable."""
        return int((self.region & ~self.usable).sum())

    @property
    def coordinates(self) -> Floats:
        """x and y of every pixel."""
        rows, columns = np.indices(self.image.shape)
        return self.to_arcsec(columns, rows)

    @property
    def radius(self) -> float:
        """How far the chosen pixels reach from `centre`, along x or y."""
        return float(np.abs(self._compute_region_coordinates().T - self.centre).max())

    def to_arcsec(self, columns: ArrayLike, rows: ArrayLike) -> Floats:
        return np.tensordot(self.placement, np.broadcast_arrays(columns, rows, 1.0), 1)

    def compute_subpixel_offsets(self, count: int, width: float = 1.0) -> Floats:
        """Return x and y of `count` by `count` points that tile a square of `width` pixels."""
        steps = width * ((np.arange(count) + 0.5) / count - 0.5)
        return np.asarray(self.placement[:, :2] @ np.reshape(np.meshgrid(steps, steps), (2, -1)))

    def to_pixel(self, position: ArrayLike) -> Floats:
        """Return the column and row of one x and y."""
        offset = np.asarray(position, float) - self.placement[:, 2]
        return np.asarray(np.linalg.solve(self.placement[:, :2], offset), float)

    def compute_east_north(self) -> Floats:
        """Return the matrix that maps an offset in x and y to one east and north, at the lens."""
        jacobian = compute_sky_jacobian(self.wcs, self.to_pixel(self.centre))
        return np.asarray(jacobian @ np.linalg.inv(self.placement[:, :2]))

    def cropped(self, centre: ArrayLike, half_width: float) -> Self:
        """A copy with only the pixels within `half_width` arcsec of `centre`, along each axis.

        Every pixel keeps its coordinates.
        """
        pixel, reach = self.to_pixel(centre)[::-1], half_width / self.pixel_scale
        start = np.floor(pixel - reach).clip(0).astype(int)
        stop = np.ceil(pixel + reach + 1).clip(0, self.image.shape).astype(int)
        window = tuple(map(slice, start.tolist(), stop.tolist(), strict=True))
        return self._with(
            **{name: getattr(self, name)[window].copy() for name in _PLANES},
            placement=np.column_stack([self.placement[:, :2], self.to_arcsec(*start[::-1])]),
            crop_origin=tuple((start + self.crop_origin).tolist()),
            wcs=self.wcs and self.wcs[window],
        )

    def cropped_to_mask(self) -> Self:
        """A copy without the pixels that neither a fit nor its checks look at, if they are many."""
        if self.image.size <= MAX_UNCROPPED_PIXELS:
            return self
        return self.cropped(self.centre, 2 * self.radius)

    def find_window_of(self, crop: Imaging) -> tuple[slice, ...]:
        start = np.subtract(crop.crop_origin, self.crop_origin)
        return tuple(map(slice, start, start + crop.image.shape, strict=True))

    def with_selection_of(self, crop: Imaging) -> Self:
        """A copy that fits the pixels chosen on a `crop` of it."""
        window = self.find_window_of(crop)
        usable, (region, surroundings) = self.usable.copy(), np.zeros((2, *self.image.shape), bool)
        usable[window], region[window] = crop.usable, crop.region
        surroundings[window] = crop._surroundings
        return self._with(
            usable=usable, region=region, _surroundings=surroundings,
            centre=crop.centre, notes=crop.notes, galaxies=crop.galaxies,
        )  # fmt: skip

    def sampled(self, plane: Floats, positions: Floats, beyond: float) -> Floats:
        """A plane of this band's shape, interpolated at any x and y."""
        shifted = np.moveaxis(positions, 0, -1) - self.placement[:, 2]
        pixels = np.moveaxis(shifted @ np.linalg.inv(self.placement[:, :2]).T, -1, 0)
        return np.asarray(
            ndimage.map_coordinates(plane, pixels[::-1].round(9), order=1, cval=beyond)
        )

    def masked(self, mask: ArrayLike) -> Self:
        """Return a copy that fits only those of its pixels where `mask` is true.

        Parameters
        ----------
        mask : bool array (rows, columns)

        Returns
        -------
        Imaging
        """
        narrowed = self._with()
        narrowed._choose(mask)
        return narrowed if self.region.all() else narrowed._with(centre=self.centre)

    def annulus(self, inner: float, outer: float, centre: tuple[float, float] = (0, 0)) -> Self:
        """Return a copy that fits only those of its pixels with inner <= radius <= outer.

        Parameters
        ----------
        inner, outer : float
            In arcsec.
        centre : (float, float)
            x and y in arcsec. The copy expects the lens there.

        Returns
        -------
        Imaging
        """
        inner, outer = convert_quantity("annulus", (inner, outer), "arcsec")
        centre = validate_point("centre", centre)
        if not 0 <= inner < outer:
            raise ValueError(f"annulus needs 0 <= inner < outer, not inner {inner}, outer {outer}")
        x, y = self.coordinates
        # Rounding keeps a pixel on the boundary on the same side in every cutout.
        distance = np.round(np.hypot(x - centre[0], y - centre[1]), 9)
        narrowed = self._with()
        narrowed._choose((distance >= inner) & (distance <= outer), "annulus")
        return narrowed.with_centre(centre)

    def with_centre(self, centre: ArrayLike) -> Self:
        """A copy that expects the lens at this x and y."""
        return self._with(centre=validate_point("centre", centre))

    def with_image(self, image: ArrayLike) -> Self:
        """Return a copy with other pixel values, and the same noise, PSF and selected pixels.

        Parameters
        ----------
        image : array (rows, columns)
            Pixels that are not finite are excluded.

        Returns
        -------
        Imaging
        """
        plane = self._like_image("image", image)
        was_blank = ~np.isfinite(self.image) & find_measured_pixels(self.noise)
        usable = (self.usable | was_blank) & np.isfinite(plane)
        return self._with(image=plane, usable=usable, foreground=np.zeros(plane.shape))

    def with_added_noise(self, sigma: Floats) -> Self:
        return self._with(noise=np.hypot(self.noise, sigma), noise_is_given=True)

    def with_positions(self, positions: ArrayLike) -> Self:
        """Return a copy with the positions of several images of one source point.

        Parameters
        ----------
        positions : array (image_count, 2)
            x and y of at least two images, in arcsec. They guide the search, and do not enter
            the likelihood.

        Returns
        -------
        Imaging
        """
        points = np.array(convert_quantity("positions", positions, "arcsec"), float)
        if (
            points.ndim != 2
            or points.shape[1] != 2
            or len(points) < 2
            or not np.isfinite(points).all()
        ):
            raise ValueError("positions must be at least two pairs of x and y, in arcseconds")
        if np.abs(points - self.centre).max() > self.radius:
            raise ValueError("positions must lie on the image, in arcseconds from its centre")
        return self._with(positions=points)

    def with_surroundings(self, pixels: Flags) -> Self:
        """A copy that may look at these pixels too, for a first idea of the lens galaxy."""
        return self._with(_surroundings=pixels)

    def with_galaxies(self, galaxies: Floats) -> Self:
        """A copy that knows a group's members, the primary first."""
        if np.abs(galaxies[0, :2] - self.centre).max() > self.radius:
            raise ValueError(
                f"members[0] at {galaxies[0, :2].round(2)} arcsec is outside the fitted region, of "
                f"radius {self.radius:.3g} about {np.round(self.centre, 2)}: x and y count from the "
                "centre of the image, and the primary comes first"
            )
        return self._with(galaxies=galaxies)

    def widened(self) -> Self:
        return self._with(region=self.region | self._surroundings)

    def flagged(self, bad: Flags) -> Self:
        """A copy in which these pixels count as unusable."""
        return self._with(usable=self.usable & ~bad)

    def noted(self, text: str) -> Self:
        """A copy that records a choice made for the user."""
        return self._with(notes=[*self.notes, text])

    def with_foreground(self, foreground: Floats) -> Self:
        """A copy that knows roughly the light that is not lensed."""
        return self._with(foreground=foreground)

    def aligned_to(self, reference: Imaging) -> Self:
        """A copy in another band's coordinates, by WCS. Without one, the arrays share a centre."""
        if self is reference or self.wcs is None or reference.wcs is None:
            return self
        height, width = self.image.shape
        column, row = self.to_pixel(self.centre)  # distortion is linearised at the lens
        pixels = np.array([column + np.array([-9, 9, 0]), row + np.array([-6, -6, 12]), np.ones(3)])
        there = reference.to_arcsec(*pixel_to_pixel(self.wcs, reference.wcs, *pixels[:2]))
        placement = there @ np.linalg.inv(pixels)
        middle = placement @ [(width - 1) / 2, (height - 1) / 2, 1]
        if not np.hypot(*middle) < max(self.image.shape) * self.pixel_scale + reference.radius:
            raise ValueError("the WCS of a band does not overlap that of the first band")
        centre = placement @ np.linalg.solve(
            np.vstack([self.placement, [0, 0, 1]]), [*self.centre, 1]
        )
        return self._with(placement=placement, centre=(float(centre[0]), float(centre[1])))

    @property
    def _lensed(self) -> tuple[Floats, Floats]:
        """The image less its foreground, and its noise with the foreground's uncertainty."""
        return self.image - self.foreground, np.hypot(
            self.noise, _FOREGROUND_ERROR * self.foreground
        )

    @property
    def noise_unit(self) -> float:
        return float(np.median(self.noise[self.mask]))

    def standardise(self) -> Self:
        """Return a copy in units of `noise_unit`, rounded so that any flux unit gives the same bits.

        The optimisers of the galaxy fit and the search amplify a change in the last digit into
        another mesh. The likelihood never sees these values.
        """
        with np.errstate(all="ignore"):  # in unusable pixels
            levels = np.round(_NOISE_LEVELS_PER_OCTAVE * np.log2(self.noise / self.noise_unit))
            noise = np.exp2(levels / _NOISE_LEVELS_PER_OCTAVE)
            step = noise / _IMAGE_LEVELS_PER_SIGMA
            image = step * np.round(self.image / self.noise_unit / step)
        return self._with(image=image, noise=noise, foreground=np.zeros(image.shape))

    def without_wings(self) -> Self:
        """A copy with only the core of the PSF, which is not normalised again."""
        return self._with(psf=core(self.psf))

    def binned(self, max_pixel_count: int) -> Self:
        """A copy with about this many fitted pixels at most, cropped to them."""
        blocks = Binning(self.mask, max_pixel_count)
        corner = self.to_arcsec(
            *(side.start + (blocks.factor - 1) / 2 for side in blocks.box[::-1])
        )
        return self._with(
            image=blocks.average_blocks(self.image),
            noise=np.sqrt(blocks.sum_blocks(np.where(self.mask, self.noise, 0) ** 2))
            / blocks.counts,
            foreground=blocks.average_blocks(self.foreground),
            psf=rebin(self.psf, blocks.factor),
            pixel_scale=blocks.factor * self.pixel_scale,
            placement=np.column_stack([blocks.factor * self.placement[:, :2], corner]),
            usable=blocks.usable,
            region=blocks.usable,
            _surroundings=blocks.usable,
            wcs=None,
        )

    def coarsened(self, max_pixel_count: int, peak_snr: float = np.inf) -> Self:
        """A cheap copy for searching: binned, and with only the PSF's core.

        The noise is raised to keep below `peak_snr`, which smooths the likelihood.
        """
        small = self.binned(max_pixel_count)
        ratio = np.divide(*(part[small.mask] for part in small._lensed))
        noise = np.hypot(small.noise, 0.1 * _FOREGROUND_ERROR * small.foreground)
        return small._with(
            noise=noise * max(1, ratio.max() / peak_snr), psf=trim(small.psf, lost=0.12)
        )

    def significance(self) -> Floats:
        """Signal to noise after smoothing on the scale of the PSF; zero where not fitted."""
        sigma = max(fwhm_in_pixels(self.psf) / 3, 1.0)
        ratio = np.divide(*self._lensed, out=np.zeros(self.image.shape), where=self.mask)
        return np.asarray(smooth_significance(ratio, sigma, "constant") * self.mask)

    def arcs(self) -> Floats:
        """Weights that sum to 1 and pick out the significant light."""
        significance = self.significance()
        weights = np.clip(significance - max(3.0, 0.1 * significance.max()), 0, None)
        if np.count_nonzero(weights) < MIN_PIXELS:
            weights = self.mask * np.clip(significance, 1e-3, None) ** 4
        return np.asarray(weights / weights.sum())

    @property
    def brightness(self) -> float:
        """The arcs' typical pixel value, and at least the noise: the unit of priors on light."""
        typical = self.arcs()[self.mask] @ self._lensed[0][self.mask]
        return max(float(typical), self.noise_unit)
