"""What a WCS is believed about: the scale, the shape of a pixel and north, all at the lens."""

import re
import warnings
from typing import Any

import numpy as np
from astropy import units
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.utils.exceptions import AstropyWarning
from astropy.wcs import WCS
from astropy.wcs.utils import proj_plane_pixel_scales
from scipy import linalg

from pymc_lensing.data.table_cells import spell_unit
from pymc_lensing.data.validation import Floats, convert_quantity

_MAX_PIXEL_SCALE = 60.0  # arcsec. With no CD or CDELT card, wcslib assumes 1 degree
_MAX_ANISOTROPY = 0.01  # of a pixel's longest diameter over its shortest, less 1
_NEGLIGIBLE_ANISOTROPY = 3e-4

_SIP_CARD = re.compile(r"(A|B|AP|BP)_(ORDER|DMAX|\d+_\d+)")
_TPV_CARD = re.compile(r"PV[12]_\d+")
_PC_CARD = re.compile(r"PC\d+_?\d+")
_FRAMES = ("", "ICRS", "FK5", "FK4", "FK4-NO-E")  # the values of RADESYS that astropy converts
_EQUINOXES = (1900, 1950, 1975, 2000)  # EPOCH, its synonym, often holds the observation's date
# Lookup tables move a pixel by a fraction of its width, and do not survive a cutout.
_LOOKUP_TABLE_CARD = re.compile(r"(CPDIS|CPERR|DP|D2IMDIS|D2IMERR|D2IM)\d.*|D2IMEXT|AXISCORR")


class MissingWcsError(ValueError):
    """Sky coordinates were given for an image that has none."""


def _get_number(header: fits.Header, keyword: str, default: float) -> float:
    return value if isinstance(value := header.get(keyword), int | float) else default


def read_wcs(header: fits.Header) -> tuple[WCS | None, list[str]]:
    """Return a header's celestial WCS, if it has one with a scale, and notes on what was ignored."""
    axis_type, notes = str(header.get("CTYPE1", "")), []
    stale = [] if axis_type.endswith("-SIP") else list(filter(_SIP_CARD.fullmatch, header))
    if axis_type.removesuffix("-SIP").endswith("-TAN") and "PV1_5" in header:
        stale += filter(_TPV_CARD.fullmatch, header)
    if stale:
        notes.append(f"Distortion terms were ignored, because CTYPE1 is {axis_type}.")
    dropped = {*stale, *filter(_LOOKUP_TABLE_CARD.fullmatch, header)}
    # wcslib prefers PC to CD, even where PC and CDELT state no scale.
    pc_step = max(abs(_get_number(header, f"PC1_{axis}", 2 - axis)) for axis in (1, 2))
    states_no_scale = pc_step * abs(_get_number(header, "CDELT1", 1)) > _MAX_PIXEL_SCALE / 3600
    if states_no_scale and ("CD1_1" in header or "CD1_2" in header):
        dropped |= {*filter(_PC_CARD.fullmatch, header)}
    cards = fits.Header([card for card in header.cards if card.keyword not in dropped], copy=True)
    for keyword in ("CUNIT1", "CUNIT2"):
        if keyword in cards:
            cards[keyword] = spell_unit(str(cards[keyword]))
    with warnings.catch_warnings(action="ignore", category=AstropyWarning):
        try:
            wcs = WCS(cards, naxis=2)
            wcs.wcs.set()
        except (ValueError, KeyError, MemoryError) as error:  # wcslib raises each of these
            return None, [f"The WCS was ignored: {' '.join(str(error).split())}"]
    if not wcs.has_celestial:
        return None, []
    valid_wcs, scale_notes = validate_wcs(wcs)
    return valid_wcs, notes + scale_notes


def validate_wcs(wcs: WCS | None) -> tuple[WCS | None, list[str]]:
    """Return a copy without SIP terms that CTYPE does not state, or None if it has no scale."""
    if wcs is None:
        return None, []
    wcs, notes = wcs.deepcopy(), []
    wcs.wcs.set()  # converts CUNIT to degrees
    if wcs.sip is not None and not wcs.wcs.ctype[0].endswith("-SIP"):
        wcs.sip, notes = None, [f"Distortion terms were ignored: CTYPE1 is {wcs.wcs.ctype[0]}."]
    if (
        not wcs.has_celestial
        or proj_plane_pixel_scales(wcs.celestial).max() > _MAX_PIXEL_SCALE / 3600
    ):
        return None, ["The WCS was ignored, because it states no pixel scale."]
    if (frame := wcs.wcs.radesys.upper()) not in _FRAMES:
        if match := re.fullmatch(r"[BJ](\d{4})(\.0*)?", frame):
            wcs.wcs.equinox = float(match[1])
        else:
            notes.append(f"RADESYS {frame} was ignored, so sky positions may be offset.")
        frame = ""  # wcslib then derives it from the equinox
    if np.isfinite(equinox := wcs.wcs.equinox) and equinox not in _EQUINOXES:
        notes.append(f"The equinox {equinox:g} was taken for a date, and replaced by J2000.")
        wcs.wcs.equinox, frame = 2000.0, "ICRS" if frame == "ICRS" else "FK5"
    wcs.wcs.radesys = frame
    wcs.wcs.set()
    return wcs if wcs.naxis == 2 else wcs.celestial, notes


def locate_position(wcs: WCS | None, position: Any) -> Floats:
    """Return the column and row of a SkyCoord, or of (RA, Dec) in degrees."""
    if wcs is None:
        raise MissingWcsError("position needs an image with a WCS")
    if not isinstance(position, SkyCoord):
        angles = np.asarray(convert_quantity("position", position, "deg"), float)
        if angles.shape != (2,) or not (np.isfinite(angles[0]) and abs(angles[1]) <= 90):
            raise ValueError(f"position must be an RA and a Dec, in degrees, not {position!r}")
        position = SkyCoord(*angles, unit="deg")
    return np.array(wcs.world_to_pixel(position), float)


def compute_sky_jacobian(wcs: WCS, pixel: Floats) -> Floats:
    """Return the arcsec east (row 0) and north (row 1) for a step of one column and of one row."""
    steps = np.array([[0, 1, -1, 0, 0], [0, 0, 0, 1, -1]]) / 2
    sky = wcs.pixel_to_world(*(np.reshape(pixel, (2, 1)) + steps)).icrs
    offsets = units.Quantity(sky[0].spherical_offsets_to(sky[1:])).to_value("arcsec")
    return np.asarray(offsets[:, ::2] - offsets[:, 1::2])


def compute_pixel_scale(wcs: WCS | None, pixel: Floats) -> float:
    """Return the square root of a pixel's area, in arcsec."""
    if wcs is None:
        raise ValueError("the image has no WCS with a scale, so pixel_scale is needed, in arcsec")
    scale = np.sqrt(abs(np.linalg.det(compute_sky_jacobian(wcs, pixel))))
    return float(f"{scale:.6g}")  # further digits are the rounding error of the differences


def compute_pixel_shape(wcs: WCS | None, pixel: Floats) -> Floats:
    """Return the symmetric matrix of determinant 1 that maps pixel offsets to true angles."""
    if wcs is None:
        return np.eye(2)
    jacobian = compute_sky_jacobian(wcs, pixel)
    longest, shortest = linalg.svdvals(jacobian)
    if not longest < (1 + _MAX_ANISOTROPY) * shortest:
        across, up = np.hypot(*jacobian)
        angle = np.degrees(np.arccos(jacobian[:, 0] @ jacobian[:, 1] / (across * up)))
        raise ValueError(
            f'the WCS has oblong or skewed pixels, {across:.4g}" by {up:.4g}" with sides at '
            f"{angle:.1f} degrees: resample the image to square pixels"
        )
    if longest < (1 + _NEGLIGIBLE_ANISOTROPY) * shortest:
        return np.eye(2)
    return np.asarray(linalg.polar(jacobian)[1] / np.sqrt(longest * shortest))
