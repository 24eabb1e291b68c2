"""The 2-D planes of FITS, NumPy and text files, opened without loading their pixels."""

import bz2
import gzip
import lzma
import os
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits
from astropy.utils.exceptions import AstropyWarning

from pymc_lensing.data.validation import Floats, convert_to_2d_array

type Window = tuple[slice, slice]

MAX_IMAGE_PIXELS = 2048**2
MAX_TEXT_BYTES = 30 * MAX_IMAGE_PIXELS
_MAX_CUBE_DEPTH = 1000
_FITS_BLOCK_BYTES = 2880
_LARGE_FILE_BYTES = 20_000_000

# How extensions are named for each role, perhaps with a band, as in VIS_FLUX or SCI_F814W.
_ROLE_NAMES = {
    "image": ("SCI", "SCIENCE", "FLUX", "IMAGE", "DATA"),
    "sigma": ("ERR", "ERROR", "RMS", "SIGMA", "NOISE", "UNCERT"),
    "variance": ("VAR", "VARIANCE"),
    "weight": ("WHT", "WEIGHT", "WEIGHTS", "IVAR", "INVVAR"),
    "psf": ("PSF",),
    "mask": ("MASK",),
    "flags": ("DQ", "FLG", "FLAG", "FLAGS", "BPM"),
    "context": ("CTX", "CON"),
}
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names}
_UNCERTAINTY_ROLES = {"VarianceUncertainty": "variance", "InverseVariance": "weight"}  # CCDData's
_DECOMPRESSORS: dict[str | None, Callable[..., Any]] = {
    "gzip": gzip.open,
    "bzip2": bz2.open,
    "lzma": lzma.open,
}


@dataclass(frozen=True, eq=False)
class Plane:
    """One 2-D image of a file, or an array."""

    pixels: Any  # is read by slicing
    label: str = "an array"
    header: fits.Header = field(default_factory=fits.Header)
    hdu: Any = None
    hdu_index: int = 0
    name: str = ""
    version: int = 1
    role: str | None = None
    band: str = ""
    cube_index: int | None = None
    primary_header: fits.Header = field(default_factory=fits.Header)

    @property
    def shape(self) -> tuple[int, int]:
        height, width = self.pixels.shape[-2:]
        return height, width

    def read_window(self, window: Window = np.s_[:, :]) -> Any:
        """Return the pixels in their stored type."""
        depths = self.pixels.shape[:-2]
        leading = np.unravel_index(self.cube_index or 0, depths) if depths else ()
        with report_read_errors(self.label):
            return np.asanyarray(self.pixels[*map(int, leading), *window])

    def has_datasum_mismatch(self) -> bool:
        """Mosaics are not summed, nor compressed HDUs, whose DATASUM is of other bytes."""
        if "DATASUM" not in self.header or isinstance(self.hdu, fits.CompImageHDU):
            return False
        with report_read_errors(self.label):
            return np.prod(self.pixels.shape) <= MAX_IMAGE_PIXELS and not self.hdu.verify_datasum()

    def read_floats(self, window: Window = np.s_[:, :]) -> Floats:
        with np.errstate(invalid="ignore"):  # a signalling NaN
            return convert_to_2d_array(self.label, self.read_window(window))


@contextmanager
def report_read_errors(label: str) -> Iterator[None]:
    """Raise a ValueError that names the file, whatever a library raises for its content."""
    try:
        with warnings.catch_warnings(action="ignore", category=AstropyWarning):
            yield
    except Exception as error:  # noqa: BLE001 - each decompressor and parser has its own types
        prefix = f"cannot read {label}: "
        raise ValueError(prefix + str(error).removeprefix(prefix)) from None


def escape_file_name(path: Path) -> str:
    """Return the name as valid Unicode, with bytes that are not UTF-8 as backslash escapes."""
    return os.fsencode(path.name).decode(errors="backslashreplace")


def split_selectors(source: str | os.PathLike[str]) -> tuple[Path, list[str]]:
    """Split "file.fits[SCI,2][r]" into the path and the text of each bracket."""
    text, selectors = os.path.expanduser(source), list[str]()
    while not os.path.isfile(text) and (match := re.fullmatch(r"(.*)\[([^\[\]]+)\]", text)):
        text, selectors = match[1], [match[2], *selectors]
    return Path(text), selectors


def _verify_compression(path: Path, compression: str | None) -> None:
    """Read a compressed file to its end, where its checksum is."""
    if open_file := _DECOMPRESSORS.get(compression):
        with report_read_errors(escape_file_name(path)), open_file(path) as stream:
            while stream.read(2**22):
                pass


def open_fits(path: Path, stack: ExitStack) -> fits.HDUList:
    """Open a FITS file until `stack` closes, and refuse it if it is truncated or corrupt."""
    hdus = stack.enter_context(fits.open(path))
    hdus.readall()
    last = hdus[-1].fileinfo()
    compression = last["file"].compression
    if path.stat().st_size <= _LARGE_FILE_BYTES:  # before corrupt pixels cause other errors
        _verify_compression(path, compression)
    else:  # last, so that a refusal from the headers does not wait for it
        stack.push(lambda error, *_: None if error else _verify_compression(path, compression))
    end = last["datLoc"] + last["datSpan"]
    min_size = end - _FITS_BLOCK_BYTES + 1  # some writers leave the last block unpadded
    if not compression and (size := path.stat().st_size) < min_size:
        raise ValueError(f"it is truncated: {size:,} bytes of at least {min_size:,}")
    # astropy stops at a header that it cannot parse, and at stray bytes, with the same warning.
    last["file"].seek(end)
    surplus = (last["file"].read(_FITS_BLOCK_BYTES) or b"").rstrip(b"\0")
    if surplus and (b"XTENSION".startswith(surplus[:8]) or len(surplus) == _FITS_BLOCK_BYTES):
        raise ValueError(f"it is truncated or corrupt in the header of extension {len(hdus)}")
    return hdus


def _get_full_name(hdu: Any) -> str:
    """Return EXTNAME, joined to an EXTVER that is text, as in SCI_F444W."""
    name = "" if hdu.name == "PRIMARY" else hdu.name
    is_text = isinstance(hdu.ver, str) and not hdu.ver.isdecimal()
    return (f"{name}_{hdu.ver}" if is_text else name).upper()


def _parse_role_and_band(hdu: Any, allows_band_suffix: bool) -> tuple[str | None, str]:
    header, name = hdu.header, _get_full_name(hdu)
    words = re.split(r"[_. -]", name)
    if role := _ROLES.get(words[-1]):
        band = name.removesuffix(words[-1])[:-1]
    elif allows_band_suffix and (role := _ROLES.get(words[0])):
        band = name.removeprefix(words[0])[1:]
    else:
        types = (str(header.get(keyword)).upper() for keyword in ("IMAGETYP", "EXTTYPE"))
        role, band = next(filter(None, map(_ROLES.get, types)), None), ""
    return _UNCERTAINTY_ROLES.get(header.get("UTYPE"), role), band or str(header.get("BAND", ""))


def _split_cube(plane: Plane) -> list[Plane]:
    if (depth := int(np.prod(plane.pixels.shape[:-2]))) > _MAX_CUBE_DEPTH:
        raise ValueError(f"it has {depth} planes, past the limit of {_MAX_CUBE_DEPTH}")
    if depth <= 1:
        return [plane]
    return [
        replace(
            plane,
            label=f"{plane.label}[{plane.header.get(f'BAND{index}', index)}]",
            band=str(plane.header.get(f"BAND{index}", plane.band)).upper(),
            cube_index=index,
        )
        for index in range(depth)
    ]


def list_hdu_planes(hdus: fits.HDUList, file_name: str) -> list[Plane]:
    images = {index: hdu for index, hdu in enumerate(hdus) if hdu.is_image and len(hdu.shape) >= 2}
    # Beside an image with no band, a suffix names a component, as in JWST's VAR_POISSON.
    allows_band_suffix = {"", *_ROLE_NAMES["image"]}.isdisjoint(
        map(_get_full_name, images.values())
    )
    planes, repeat_counts = [], Counter[Any]()
    for index, hdu in images.items():
        name = "" if hdu.name == "PRIMARY" else hdu.name
        role, band = _parse_role_and_band(hdu, allows_band_suffix)
        version = int(hdu.ver) if str(hdu.ver).isdecimal() else 1
        if role:  # repeats with no EXTVER count as versions
            key = name, role, band, version
            version += repeat_counts[key]
            repeat_counts[key] += 1
        label = file_name + (f"[{name or index}]" if index else "")
        if name and (version > 1 or isinstance(hdu.ver, str)):
            label = f"{file_name}[{name},{version if version > 1 else hdu.ver}]"
        pixels = hdu.section if hdu.fileinfo() else hdu.data
        plane = Plane(pixels, label, hdu.header, hdu, index, name, version, role, band.upper())
        planes += _split_cube(replace(plane, primary_header=hdus[0].header))
    return planes


def _read_text(path: Path) -> Any:
    """Rows of numbers, the lowest y first, under any lines of title."""
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(f"it is past the limit of {MAX_TEXT_BYTES:,} bytes for a text image")
    lines = path.read_text(encoding="utf-8-sig").splitlines()
    if any(re.search(r"\d,\d", line) and re.search(r"\d[;\t ]+[-\d]", line) for line in lines):
        raise ValueError("its commas may be decimal marks: save it with decimal points")
    rows = [re.sub(r'[,;"]', " ", line).replace("\N{MINUS SIGN}", "-") for line in lines]
    number = re.compile(r"[-+]?([\d.]+(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
    for index, row in enumerate(rows):
        # A row that is mostly numbers is data, so a damaged first row is refused and not skipped.
        if 2 * sum(bool(number.fullmatch(word)) for word in row.split()) > len(row.split()):
            return np.loadtxt(rows[index:], ndmin=2)
    raise ValueError("it holds no row of numbers")


def list_planes(path: Path, stack: ExitStack) -> list[Plane]:
    """Return every 2-D plane of a file, which stays open until `stack` closes."""
    file_name = escape_file_name(path)
    with report_read_errors(file_name):
        match path.suffix.lower():
            case ".txt" | ".dat" | ".csv" | ".tsv":
                return [Plane(_read_text(path), file_name)]
            case ".npy":
                array = np.load(path, mmap_mode="r")
                if array.ndim == 3 and 1 < len(array) <= _MAX_CUBE_DEPTH:
                    indices = range(len(array))
                    return [Plane(array, f"{file_name}[{i}]", cube_index=i) for i in indices]
                return [wrap_array(file_name, array)]
        return list_hdu_planes(open_fits(path, stack), file_name)


def wrap_array(label: str, array: Any) -> Plane:
    pixels = np.asanyarray(array)
    pixels = pixels.squeeze() if pixels.ndim > 2 else pixels
    if pixels.ndim != 2:
        raise ValueError(f"{label} must be a 2-D array, but has shape {pixels.shape}")
    return Plane(pixels, label)
