"""PSFs from files: images whose header states their sampling, and PSFEx models."""

import os
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from astropy.io import fits

from pymc_lensing.data.astrometry import compute_pixel_scale, read_wcs
from pymc_lensing.data.files import (
    Plane,
    escape_file_name,
    open_fits,
    report_read_errors,
    split_selectors,
)
from pymc_lensing.data.psf import check_psf_size
from pymc_lensing.data.validation import Floats, validate_positive_number

_SCALE_KEYWORDS = ("PIXELSCL", "PIXSCALE", "PIXSCL", "PIXEL_SCALE")
_DETECTOR_SAMPLING_KEYWORDS = ("DET_SAMP", "OVERSAMP", "OVERSAMPLING", "SUBSAMP")
_GRID_KEYWORDS = ("NXPSFS", "NYPSFS")  # of STScI's grids of effective PSFs
_GRID_OVERSAMPLE = 4
_MAX_UNTYPED_SCALE_RATIO = 10  # to the image's pixels. A larger CD with no CTYPE is not in degrees
_SCALE_TOLERANCE = 0.02  # between two statements of one pixel scale


class SampledPsf(NamedTuple):
    pixels: Floats
    oversample: float = 1.0  # the image's pixel scale over the PSF's
    kind: str | None = None
    note: str = ""


def _find_stated_scales(plane: Plane, header: fits.Header, pixel_scale: float) -> dict[str, float]:
    scales = {
        keyword: validate_positive_number(f"{keyword} of {plane.label}", header[keyword])
        for keyword in _SCALE_KEYWORDS
        if keyword in header
    }
    middle, typed_header = np.array(plane.shape[::-1]) / 2, header.copy()
    typed_header.update(CTYPE1="RA---TAN", CTYPE2="DEC--TAN")
    if wcs := read_wcs(header)[0]:
        scales["WCS"] = compute_pixel_scale(wcs, middle)
    elif not scales and (wcs := read_wcs(typed_header)[0]):
        scale = compute_pixel_scale(wcs, middle)
        scales = {"WCS": scale} if scale < _MAX_UNTYPED_SCALE_RATIO * pixel_scale else {}
    return scales


def read_psf_plane(plane: Plane, pixel_scale: float, oversample: float | None) -> SampledPsf:
    """Read a PSF image. Its sampling is `oversample` if that is given, or else its header's.

    An image with a stated pixel scale holds the flux in its own pixels, so its kind is optical.
    """
    header, kind, note = plane.header, None, f"The PSF is {plane.label}"
    scales = _find_stated_scales(plane, header, pixel_scale)
    is_stated = scales or any(key in header for key in _DETECTOR_SAMPLING_KEYWORDS + _GRID_KEYWORDS)
    if not is_stated and not plane.primary_header.get("NAXIS"):  # else it describes its own pixels
        header = plane.primary_header
        scales = _find_stated_scales(plane, header, pixel_scale)
    stated = " and ".join(f'{scale:.4g}" by its {key}' for key, scale in scales.items())
    ratios = [pixel_scale / scale for scale in scales.values()]
    keywords = [keyword for keyword in _DETECTOR_SAMPLING_KEYWORDS if keyword in header]
    if any(keyword in header for keyword in _GRID_KEYWORDS):
        oversample = _GRID_OVERSAMPLE if oversample is None else oversample
        oversample, kind = validate_positive_number("psf_oversample", oversample), "effective"
        note += (
            f", an effective PSF with {_GRID_OVERSAMPLE} pixels across one of the detector's. "
            "If the image is resampled, pass psf_oversample"
        )
    elif oversample is not None:
        oversample = validate_positive_number("psf_oversample", oversample)
        if ratios and np.allclose(ratios, oversample, rtol=_SCALE_TOLERANCE):
            kind = "optical"
        elif ratios:
            note += f". psf_oversample overrides its pixel scale, {stated}"
    elif ratios:
        if not np.allclose(ratios, ratios[0], rtol=_SCALE_TOLERANCE):
            raise ValueError(f"psf: {plane.label} has pixels of {stated}: pass psf_oversample")
        oversample, kind = ratios[0], "optical"
        note += f", with pixels of {stated}"
    elif keywords:
        oversample = validate_positive_number(keywords[0], header[keywords[0]])
        note += (
            f". It states no pixel scale, so {keywords[0]} was taken to refer to the image's "
            "pixels. If the image is resampled, pass psf_oversample"
        )
    check_psf_size(plane.shape, oversample or 1)
    return SampledPsf(plane.read_floats(), oversample or 1, kind, f"{note}.")


def _evaluate_psfex(table: Any, pixel: Floats, image_shape: tuple[int, int]) -> tuple[Floats, str]:
    """Sum the basis images, each times its monomial in x and y."""
    header, basis = table.header, np.asarray(table.data["PSF_MASK"][0], float)
    basis = basis.reshape(-1, header["PSFAXIS2"], header["PSFAXIS1"])
    variables = [header[f"POLNAME{i + 1}"].replace("WIN", "") for i in range(header["POLNAXIS"])]
    if variables == ["X_IMAGE", "Y_IMAGE"] and header["POLNGRP"] == 1:
        zero, span = np.array([[header[f"POL{key}{i}"] for i in "12"] for key in ("ZERO", "SCAL")])
        # A cutout no longer says where on the detector it lay.
        if (np.array(image_shape[::-1]) > 0.9 * span).all():
            x, y = (pixel + 1 - zero) / span
            degree = header["POLDEG1"]
            terms = [x**i * y**j for j in range(degree + 1) for i in range(degree + 1 - j)]
            return np.tensordot(terms, basis, 1), "at the lens"
    return basis[0], "at the centre of its field"


def read_psfex_model(source: Any, pixel: Floats, image_shape: tuple[int, int]) -> SampledPsf | None:
    """Evaluate a PSFEx model at the image's column and row `pixel`, or return None if it is not one."""
    if not isinstance(source, str | os.PathLike):
        return None
    path, selectors = split_selectors(source)
    if not path.is_file() or path.suffix.lower() not in (".psf", ".fits", ".gz"):
        return None
    label = escape_file_name(path)
    with ExitStack() as stack, report_read_errors(label):
        hdus = open_fits(path, stack)
        tables = {str(index): hdu for index, hdu in enumerate(hdus) if "PSF_SAMP" in hdu.header}
        tables = {index: hdu for index, hdu in tables.items() if not hdu.is_image}
        if not tables:
            return None
        chosen = [hdu for index, hdu in tables.items() if selectors in ([], [index], [hdu.name])]
        if len(chosen) != 1:
            raise ValueError(f"choose a model, as in {label}[1], from: {', '.join(tables)}")
        pixels, location = _evaluate_psfex(chosen[0], pixel, image_shape)
        note = f"The PSF is the PSFEx model {label}, evaluated {location}."
        return SampledPsf(pixels, 1 / chosen[0].header["PSF_SAMP"], "effective", note)
