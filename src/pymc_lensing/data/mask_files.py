"""Masks from files: planes of bad-pixel bits, and DS9 regions."""

import re
import warnings
from pathlib import Path

import numpy as np
from astropy.utils.exceptions import AstropyUserWarning
from astropy.wcs import WCS

from pymc_lensing.data.files import Plane, Window, escape_file_name, report_read_errors
from pymc_lensing.data.validation import Flags

MAX_REGION_BYTES = 5_000_000
_SIZED_SHAPE = re.compile(r"(?i)((?:circle|ellipse|box)\([^,)]*,[^,)]*)((?:,[^,)]*){1,2})")
_SHAPE_WITHOUT_ANGLE = re.compile(r"(?i)\b((?:ellipse|box)\((?:[^,)]*,){3}[^,)]*)\)")
_FRAME = re.compile(
    r"(?im)^(?:[^#\n]*;)?\s*"
    r"(image|physical|fk[45]|icrs|[jb]\d{4}|galactic|ecliptic|wcs\w?|linear|amplifier|detector)\b"
)
# The mask planes of HSC and LSST that mark a pixel's value as wrong.
_BAD_PLANES = ("BAD", "SAT", "INTRP", "CR", "EDGE", "SUSPECT", "NO_DATA", "UNMASKEDNAN")
# Their bit 0 says not to use the pixel. Their other bits may be harmless, such as a detection.
_TELESCOPES_WITH_SUMMARY_BIT = ("JWST", "EUCLID", "ROMAN")


def _make_sizes_positive(shape: re.Match[str]) -> str:
    """DS9 draws a negative size as its magnitude, where the regions package refuses the file."""
    start, sizes = shape.groups()
    magnitudes = re.sub(r"(?<=,)\s*-", "", sizes)
    return start + re.sub(r"(?<=,)\s*0*\.?0*(?=[\"']?(,|$))", "1e-9", magnitudes)


def has_named_bits(plane: Plane) -> bool:
    return any(keyword.startswith("MP_") for keyword in plane.header)


def read_bad_pixels(plane: Plane, window: Window) -> tuple[Flags, str]:
    """Return the pixels that a plane of flags marks as bad, and the rule that was applied."""
    values = np.nan_to_num(plane.read_window(window), nan=-1).astype(np.int64)
    if has_named_bits(plane):
        names = [name for name in _BAD_PLANES if f"MP_{name}" in plane.header]
        bits = sum({1 << int(plane.header[f"MP_{name}"]) for name in names})
        return values & bits != 0, f"a bit of {', '.join(names)}"
    telescope = plane.header.get("TELESCOP", plane.primary_header.get("TELESCOP"))
    if plane.role == "flags" and str(telescope).upper() in _TELESCOPES_WITH_SUMMARY_BIT:
        return values & 1 != 0, "bit 0"
    return values != 0, "any bit"


def read_regions(path: Path, image: Plane, wcs: WCS | None, window: Window) -> tuple[Flags, str]:
    """Return the pixels of `window` inside a DS9 file's regions, less its excluded ones, and a note.

    Pixel coordinates refer to the whole image.
    """
    import regions  # it takes half a second, and few fits need it

    label = escape_file_name(path)
    if not path.is_file():
        raise FileNotFoundError(f"mask: there is no file {path}")
    if path.stat().st_size > MAX_REGION_BYTES:
        raise ValueError(f"mask: {label} is past the limit of {MAX_REGION_BYTES:,} bytes")
    with report_read_errors(label):
        warnings.simplefilter("error", AstropyUserWarning)  # it would skip a region with a warning
        text = _SHAPE_WITHOUT_ANGLE.sub(r"\1,0)", path.read_text(encoding="utf-8-sig"))
        text = text if _FRAME.search(text) else f"physical\n{text}"  # DS9's default
        # The package lacks DS9's physical frame, which is the image's but for LTV and LTM.
        text, is_physical = re.subn(r"(?im)^\s*physical\b", "image", text)
        shapes = regions.Regions.parse(_SIZED_SHAPE.sub(_make_sizes_positive, text), format="ds9")
        if not shapes:
            raise ValueError("it holds no region")
        if wcs is None and any(isinstance(shape, regions.SkyRegion) for shape in shapes):
            raise ValueError("its sky coordinates need an image with a WCS")

    rows, columns = np.mgrid[window].astype(float)
    if is_physical:
        for axis, values in ((1, columns), (2, rows)):
            shift, zoom = (
                image.header.get(f"LTV{axis}", 0),
                image.header.get(f"LTM{axis}_{axis}", 1),
            )
            values[:] = (values + 1 - shift) / zoom - 1
    included, excluded = np.zeros((2, *rows.shape), bool)
    is_inclusion, overlap_count = [bool(shape.meta.pop("include", True)) for shape in shapes], 0
    for shape, includes in zip(shapes, is_inclusion, strict=True):
        region = shape.to_pixel(wcs) if isinstance(shape, regions.SkyRegion) else shape
        left, right, bottom, top = region.bounding_box.extent
        box = np.s_[
            slice(*np.searchsorted(rows[:, 0], [bottom, top])),
            slice(*np.searchsorted(columns[0], [left, right])),
        ]
        inside = region.contains(regions.PixCoord(columns[box], rows[box]))
        (included if includes else excluded)[box] |= inside
        overlap_count += bool(np.any(inside))
    note = f"{overlap_count} of the {len(shapes)} regions of {label} cover pixels of the image."
    return (included if any(is_inclusion) else True) & ~excluded, note
