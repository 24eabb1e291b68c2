"""Imaging from files as archives give them."""

import os
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from astropy.nddata import overlap_slices
from astropy.wcs import WCS
from numpy.typing import ArrayLike

from pymc_lensing.data.astrometry import compute_pixel_scale, locate_position, read_wcs
from pymc_lensing.data.files import MAX_IMAGE_PIXELS, Plane, Window, split_selectors
from pymc_lensing.data.imaging import Imaging
from pymc_lensing.data.mask_files import has_named_bits, read_bad_pixels, read_regions
from pymc_lensing.data.masking import leaves_out_the_arcs
from pymc_lensing.data.noise import (
    SIGMA_EXPONENTS,
    compute_shot_noise,
    convert_noise_unit,
    parse_image_unit,
)
from pymc_lensing.data.psf import gaussian_psf
from pymc_lensing.data.psf_files import SampledPsf, read_psf_plane, read_psfex_model
from pymc_lensing.data.selection import select_plane
from pymc_lensing.data.validation import Flags, Floats, validate_choice, validate_positive_number

type Source = str | os.PathLike[str] | ArrayLike


@dataclass
class _Cutout:
    """The part of an open image that is read, and the notes made while reading it."""

    stack: ExitStack
    image: Plane
    companions: list[Plane]
    wcs: WCS | None
    lens_pixel: Floats  # its column and row in the whole image
    pixel_scale: float
    window: Window
    notes: list[str] = field(default_factory=list)
    used_planes: dict[str, Plane] = field(default_factory=dict)  # by label

    def check_shape(self, name: str, plane: Plane) -> Plane:
        if plane.shape != self.image.shape:
            raise ValueError(f"{name} has shape {plane.shape}, but image has {self.image.shape}")
        return plane

    def find_companion(self, *roles: str) -> Plane | None:
        """Return the first plane of the image's own file that has one of `roles`, and record it."""
        for role in roles:
            for plane in self.companions:
                if plane.role == role and (role == "psf" or plane.shape == self.image.shape):
                    return self.used_planes.setdefault(plane.label, plane)
        return None

    def list_plane_notes(self) -> list[str]:
        """Name the planes that fail their DATASUM, and those of the image's shape that are unused."""
        used = self.used_planes | {self.image.label: self.image}
        notes = [
            f"The pixels of {label} do not match its DATASUM: they were edited, or are corrupt."
            for label, plane in used.items()
            if plane.has_datasum_mismatch()
        ]
        labels = (plane.label for plane in self.companions if plane.shape == self.image.shape)
        if unused := [label for label in labels if label not in used]:
            notes.append(f"These planes were not used: {', '.join(unused)}.")
        return notes

    def select_plane(self, source: Source | None, name: str, *roles: str) -> Plane:
        plane = select_plane(source, name, roles, self.stack, self.image).plane
        if plane.label == self.image.label and plane.shape == self.image.shape:
            pixels = plane.read_floats(self.window), self.image.read_floats(self.window)
            if np.array_equal(*pixels, equal_nan=True):
                raise ValueError(f"{name}: {plane.label} is the image itself")
        self.used_planes[plane.label] = plane
        return plane


def _find_window(shape: tuple[int, int], pixel: Floats, side: int | None) -> Window:
    window: Window = slice(0, shape[0]), slice(0, shape[1])
    if not ((pixel > -0.5) & (pixel < np.array(shape[::-1]) - 0.5)).all():
        raise ValueError("position lies outside the image")
    if side is not None:
        window = overlap_slices(shape, (side, side), pixel[::-1], mode="trim")[0]
    if np.prod([axis.stop - axis.start for axis in window]) > MAX_IMAGE_PIXELS:
        raise ValueError(
            f"image is past the limit of {MAX_IMAGE_PIXELS:,} pixels: cut the lens out of it "
            "with position and size"
        )
    return window


def _open_cutout(
    path: Source, pixel_scale: Any, position: Any, size: Any, stack: ExitStack
) -> _Cutout:
    image, companions = select_plane(path, "image", ["image"], stack)
    wcs, notes = read_wcs(image.header)
    pixel = (np.array(image.shape[::-1]) - 1) / 2
    if position is not None:
        pixel = locate_position(wcs, position)
        _find_window(image.shape, pixel, 1)
    if pixel_scale is None:
        scale = compute_pixel_scale(wcs, pixel)
        notes.append(f'The pixel scale is {scale:.5g}", from the WCS at the lens.')
    else:
        scale = validate_positive_number("pixel_scale", pixel_scale, "arcsec")
    side = None
    if size is not None:
        side = max(round(validate_positive_number("size", size, "arcsec") / scale), 1)
    rows, columns = window = _find_window(image.shape, pixel, side)
    if isinstance(path, str | os.PathLike):
        notes.insert(0, f"The image is {image.label}.")
    if side is not None:
        notes.append(
            f"The cutout has columns {columns.start} to {columns.stop - 1} and rows {rows.start} "
            f"to {rows.stop - 1}, counted from 0."
        )
    return _Cutout(stack, image, companions, wcs, pixel, scale, window, notes)


def _read_noise(cutout: _Cutout, noise: Any, kind: str | None) -> tuple[Any, str | None]:
    """Return a number, a map or None, and its kind."""
    roles = [kind] if kind else list(SIGMA_EXPONENTS)
    if isinstance(noise, str | os.PathLike):
        plane = cutout.select_plane(noise, "noise", *roles, *SIGMA_EXPONENTS)
    elif noise is not None:
        unit = getattr(cutout.image.pixels, "unit", None)
        if "BUNIT" in cutout.image.header:
            unit = parse_image_unit(str(cutout.image.header["BUNIT"]))
        noise = convert_noise_unit(noise, kind, unit)
        if np.ndim(noise) == 0:
            return noise, kind
        plane = cutout.select_plane(noise, "noise")
    elif own_plane := cutout.find_companion(*roles):
        plane = own_plane
    else:
        return None, kind
    kind = kind or (plane.role if plane.role in SIGMA_EXPONENTS else None)
    if plane.label != "noise":
        cutout.notes.append(f"The noise is {plane.label}, read as a {kind or 'sigma'} map.")
    return cutout.check_shape("noise", plane).read_floats(cutout.window), kind


def _read_psf(cutout: _Cutout, psf: Source | None, fwhm: Any, oversample: Any) -> SampledPsf:
    own_plane = cutout.find_companion("psf") if psf is None and fwhm is None else None
    if (psf is None) == (fwhm is None) and own_plane is None:
        raise ValueError("give one of psf and psf_fwhm")
    if fwhm is not None:
        arcsec = validate_positive_number("psf_fwhm", fwhm, "arcsec")
        note = f'The PSF is a Gaussian with a FWHM of {arcsec:.3g}".'
        return SampledPsf(gaussian_psf(arcsec, cutout.pixel_scale), note=note)
    if model := read_psfex_model(psf, cutout.lens_pixel, cutout.image.shape):
        return model if oversample is None else model._replace(oversample=oversample)
    plane = own_plane or cutout.select_plane(psf, "psf", "psf")
    sampled = read_psf_plane(plane, cutout.pixel_scale, oversample)
    return sampled._replace(note="") if plane.label == "psf" else sampled


def _flag_pixels(data: Imaging, is_bad: Flags, cause: str) -> Imaging:
    if not (count := np.count_nonzero(is_bad)):
        return data
    return data.flagged(is_bad).noted(f"{count} pixels were left out for {cause}.")


def _apply_own_flags(cutout: _Cutout, data: Imaging) -> Imaging:
    """Leave out the pixels that the image's own file marks as bad."""
    if weight := cutout.find_companion("weight"):
        is_empty = ~(weight.read_floats(cutout.window) > 0)
        if not is_empty.all():  # some writers leave a placeholder of zeros
            data = _flag_pixels(data, is_empty, f"a weight of zero in {weight.label}")
    for plane in filter(None, map(cutout.find_companion, ("flags", "mask"))):
        is_bad, rule = read_bad_pixels(plane, cutout.window)
        could_mean_use = plane.role == "mask" and not has_named_bits(plane) and is_bad.any()
        if could_mean_use and (is_bad.mean() >= 0.5 or leaves_out_the_arcs(data, ~is_bad)):
            data = data.noted(f"{plane.label} was not applied: it marks more than bad pixels.")
            continue
        data = _flag_pixels(data, is_bad, f"{rule} in {plane.label}")
    return data


def _apply_mask(cutout: _Cutout, data: Imaging, mask: Source, meaning: str | None) -> Imaging:
    if isinstance(mask, str | os.PathLike) and Path(mask).suffix.lower() in (".reg", ".ds9"):
        path = Path(os.path.expanduser(mask))
        is_marked, note = read_regions(path, cutout.image, cutout.wcs, cutout.window)
        data, label = data.noted(note), "the regions"
    else:
        plane = cutout.check_shape("mask", cutout.select_plane(mask, "mask", "mask", "flags"))
        if has_named_bits(plane) or plane.role == "flags":
            if meaning == "use":
                raise ValueError(f"mask_means is use, but {plane.label} holds bad-pixel bits")
            is_bad, rule = read_bad_pixels(plane, cutout.window)
            return _flag_pixels(data, is_bad & data.usable, f"{rule} in {plane.label}")
        values, label = plane.read_floats(cutout.window), plane.label
        is_marked = np.where(np.isnan(values), meaning == "exclude", values != 0)
    if meaning is None and (not is_marked.any() or leaves_out_the_arcs(data, is_marked)):
        raise ValueError(
            "mask leaves out the arcs. If it marks pixels to exclude, set mask_means to exclude; "
            "if it is right as it is, set mask_means to use"
        )
    note = f"The {is_marked.sum()} pixels marked in {label} were taken to mean {meaning or 'use'}."
    return data.masked(~is_marked if meaning == "exclude" else is_marked).noted(note)


def _are_same_file(*sources: Any) -> bool:
    if not all(isinstance(source, str | os.PathLike) for source in sources):
        return False
    return len({split_selectors(source)[0].resolve() for source in sources}) == 1


def read_imaging(
    path: Source,
    noise: Source | None = None,
    psf: Source | None = None,
    psf_fwhm: float | None = None,
    pixel_scale: float | None = None,
    *,
    noise_kind: str | None = None,
    exposure_time: float | None = None,
    psf_oversample: float | None = None,
    psf_kind: str | None = None,
    mask: Source | None = None,
    mask_means: str | None = None,
    position: Any = None,
    size: float | None = None,
) -> Imaging:
    """Read an image, with its noise, PSF and mask, from FITS, .npy or text.

    Parameters
    ----------
    path : path, array or CCDData
        "file.fits[SCI]", "file.fits[SCI,2]" or "file.fits[r]" selects an extension or a band.
    noise : path, array or float, optional
        By default the image's own error or weight extension, or else the sky's scatter.
    psf : path or array, optional
        An image or a PSFEx model; by default the image's own PSF extension.
    psf_fwhm : float, optional
        Of a Gaussian PSF, in arcsec. It excludes `psf`.
    pixel_scale : float, optional
        In arcsec; by default from the WCS at the lens.
    noise_kind : {"sigma", "variance", "weight"}, optional
        By default from the extension's name, or else sigma, which is validated against the sky.
    exposure_time : float, optional
        Electrons per unit of the image: seconds, for an image in electrons/s. It adds the photon
        variance (smoothed image - median) / exposure_time, where that is positive.
    psf_oversample : float, optional
        The image's pixel scale over the PSF's; by default from the PSF's header.
    psf_kind : {"effective", "optical"}, optional
        An effective PSF includes the response of the image's pixel, and is sampled. An optical one
        is integrated over that pixel. By default an oversampled PSF is effective if it can be.
    mask : path or array, optional
        A map of the image's shape, or DS9 regions in a .reg or .ds9 file.
    mask_means : {"use", "exclude"}, optional
        The meaning of nonzero pixels. By default "use", and a mask that omits the arcs is refused.
    position : SkyCoord or (float, float), optional
        Of the lens, as RA and Dec in degrees; by default the centre of the image.
    size : float, optional
        The side of a square cutout around the lens, in arcsec; by default the whole image.

    Returns
    -------
    Imaging
        Its `notes` list the choices that were made automatically.
    """
    validate_choice("noise_kind", noise_kind, None, *SIGMA_EXPONENTS)
    validate_choice("mask_means", mask_means, None, "use", "exclude")
    if psf_fwhm is not None and (psf_oversample not in (None, 1) or psf_kind is not None):
        raise ValueError("psf_oversample and psf_kind describe a psf file, not psf_fwhm")
    if mask_means is not None and mask is None:
        raise ValueError(f"mask_means is {mask_means}, but no mask is given")
    with ExitStack() as stack:
        cutout = _open_cutout(path, pixel_scale, position, size, stack)
        kernel = _read_psf(cutout, psf, psf_fwhm, psf_oversample)
        noise, noise_kind = _read_noise(cutout, noise, noise_kind)
        data = Imaging(
            cutout.image.read_floats(cutout.window),
            noise,
            kernel.pixels,
            cutout.pixel_scale,
            wcs=cutout.wcs and cutout.wcs[cutout.window],
            psf_oversample=kernel.oversample,
            psf_kind=psf_kind or kernel.kind,
            noise_kind=noise_kind,
        )
        data.notes = [*cutout.notes, *filter(None, [kernel.note]), *data.notes]
        if _are_same_file(path, mask):
            # mask_means decides its sense.
            cutout.companions = [plane for plane in cutout.companions if plane.role != "mask"]
        data = _apply_own_flags(cutout, data)
        if exposure_time is not None:
            shot_noise = compute_shot_noise(data.image, exposure_time)
            data = data.with_added_noise(shot_noise).noted("Photon noise was added to the noise.")
        corner = [axis.start for axis in cutout.window[::-1]]
        lens_position = data.to_arcsec(*(cutout.lens_pixel - corner))
        is_off_centre = np.abs(lens_position).max() > data.pixel_scale
        if is_off_centre:
            note = 'The lens is at ({:.2f}", {:.2f}").'.format(*lens_position)
            data = data.with_centre(lens_position).noted(note)
        if mask is not None:
            data = _apply_mask(cutout, data, mask, mask_means)
        data.notes = [*data.notes, *cutout.list_plane_notes()]
    return data.with_centre(lens_position) if is_off_centre else data
