"""Which plane of a file has which role. A role comes from a name, or from the user."""

import os
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from astropy.nddata import CCDData

from pymc_lensing.data.files import (
    MAX_IMAGE_PIXELS,
    Plane,
    escape_file_name,
    list_hdu_planes,
    list_planes,
    split_selectors,
    wrap_array,
)


class Selection(NamedTuple):
    plane: Plane
    companions: list[Plane]  # the file's other planes of the same band


def _get_text_version(plane: Plane) -> str | None:
    version = plane.header.get("EXTVER")
    return version.upper() if isinstance(version, str) else None


def _apply_selector(planes: list[Plane], selector: str) -> list[Plane]:
    """Keep the planes that match an index, a name, "name,version" or a band."""
    name, _, version = (part.strip() for part in selector.upper().partition(","))
    if version:
        return [
            plane
            for plane in planes
            if plane.name == name and version in (str(plane.version), _get_text_version(plane))
        ]
    if not name.isdecimal():
        return [plane for plane in planes if name in (plane.name, plane.band)]
    return [plane for plane in planes if plane.hdu_index == int(name)]


def _apply_selectors(planes: list[Plane], selectors: list[str]) -> list[Plane]:
    # A number is a cube's plane after another selector, or where the file is only that cube.
    is_one_cube = all(plane.hdu_index == 0 and plane.cube_index is not None for plane in planes)
    for position, selector in enumerate(selectors):
        if selector.strip().isdecimal() and (position or is_one_cube):
            planes = [plane for plane in planes if plane.cube_index == int(selector)]
        else:
            planes = _apply_selector(planes, selector)
    return planes


def _is_same_band(plane: Plane, other: Plane) -> bool:
    if plane.version != other.version:
        return False
    if plane.band and other.band:
        return plane.band == other.band
    return plane.cube_index == other.cube_index and (plane.band == other.band or not plane.band)


def _are_copies(planes: list[Plane]) -> bool:
    """Whether all hold the same pixels. Those past the size limit are not read."""
    first, *others = planes
    return all(
        plane.shape == first.shape
        and np.prod(plane.shape) <= MAX_IMAGE_PIXELS
        and np.array_equal(plane.read_floats(), first.read_floats(), equal_nan=True)
        for plane in others
    )


def _match_band(planes: list[Plane], image: Plane) -> list[Plane]:
    """Narrow several planes to those of the image's band, chip or index in a cube."""
    if matches := [plane for plane in planes if plane.band and plane.band == image.band]:
        return matches
    if image.band and all(plane.band for plane in planes):
        return planes
    if image.cube_index is not None:
        depths = image.pixels.shape[:-2]
        cubes = [plane for plane in planes if plane.pixels.shape[:-2] == depths]
        return [plane for plane in cubes if plane.cube_index == image.cube_index] or planes
    return [plane for plane in planes if plane.version == image.version] or planes


def _find_candidates(planes: list[Plane], roles: Collection[str], is_chosen: bool) -> list[Plane]:
    for role in roles:
        if named := [plane for plane in planes if plane.role == role]:
            return named
    if is_chosen and len({plane.hdu_index for plane in planes}) == 1:
        return planes
    # In a file with nothing else, SCI or an unknown name is only a name for the content.
    if {plane.role for plane in planes} in ({None}, {"image"}):
        return planes
    if any(plane.role == "image" or (plane.name and not plane.role) for plane in planes):
        return []
    return [plane for plane in planes if plane.role is None]


def _describe_choices(planes: list[Plane], file_name: str) -> str:
    if not planes:
        return "it holds no image"
    choices = [
        plane.label.removeprefix(file_name)
        if plane.cube_index is not None
        else f"[{plane.hdu_index}] {plane.name or plane.band or 'unnamed'}"
        for plane in planes[:30]
    ]
    example = choices[0].split()[0]
    return f"choose a plane, as in {file_name}{example}, from: {', '.join(choices)}"


def select_plane(
    source: Any, name: str, roles: Collection[str], stack: ExitStack, image: Plane | None = None
) -> Selection:
    """Return the plane of an array or a file, such as "image.fits[SCI,2]", for the argument `name`.

    roles: those that may serve, the preferred one first.
    image: the plane of the image, whose band is taken from a file that has several.
    """
    if isinstance(source, CCDData) and image is None:
        hdus = source.to_hdu(hdu_mask="BPM", hdu_psf="PSF")
        hdus[0].header.remove("DATASUM", ignore_missing=True)
        chosen, *companions = list_hdu_planes(hdus, "CCDData")
        if chosen.cube_index is None:
            return Selection(chosen, companions)
    if not isinstance(source, str | os.PathLike):
        return Selection(wrap_array(name, source), [])
    path, selectors = split_selectors(source)
    if not path.is_file():
        raise FileNotFoundError(f"{name}: there is no file {path}")
    try:
        planes = list_planes(path, stack)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    candidates = _find_candidates(_apply_selectors(planes, selectors), roles, bool(selectors))
    if image is not None and len(candidates) > 1:
        candidates = _match_band(candidates, image)
    if not candidates or not _are_copies(candidates):
        file_name = escape_file_name(path)
        problem = "several planes" if candidates else "no plane"
        raise ValueError(
            f"{name}: {file_name}{''.join(f'[{text}]' for text in selectors)} has {problem} "
            f"named for the {name}; {_describe_choices(planes, file_name)}"
        )
    chosen = candidates[0]
    companions = [plane for plane in planes if plane is not chosen and _is_same_band(plane, chosen)]
    return Selection(chosen, companions)
