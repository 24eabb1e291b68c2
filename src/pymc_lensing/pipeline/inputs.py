"""From a command's options to the data that it fits. Nothing here imports PyMC or compiles."""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from pymc_lensing.data.astrometry import MissingWcsError
from pymc_lensing.data.digest import compute_digest
from pymc_lensing.data.files import escape_file_name
from pymc_lensing.data.imaging import Imaging
from pymc_lensing.data.masking import auto_mask
from pymc_lensing.data.members import convert_to_ellipticities, read_members
from pymc_lensing.data.readers import read_imaging
from pymc_lensing.pipeline.options import BAND_OPTIONS

# Every other option is in the digest. These are in it through the data that they read, shape only
# the report, which is always written again, or shape one model alone.
_OPTIONS_OUTSIDE_DIGEST = {
    *BAND_OPTIONS, "images", "members", "command", "out", "cores", "overwrite", "notes",
    "position_is_optional", "redshifts", "absolute_magnitude", "lens", "nfw_scale_radius",
}  # fmt: skip


@dataclass(frozen=True)
class Inputs:
    title: str
    bands: Mapping[str, Imaging]  # with the pixels chosen
    members: pd.DataFrame | None
    notes: list[str]  # those that belong to no band
    digest: str

    def list_notes(self, bands: Mapping[str, Imaging]) -> list[str]:
        """Return every choice made, given the bands as they are finally fitted."""
        notes = list(self.notes)
        for name, data in bands.items():
            notes += [f"{name}: {note}" if len(bands) > 1 else note for note in data.notes]
        return notes


def compute_input_digest(
    bands: Mapping[str, Imaging], members: pd.DataFrame | None, options: Namespace
) -> str:
    """Return the digest of all that shapes a fit: the bands as read, the members and the options."""
    settings = sorted(
        item for item in vars(options).items() if item[0] not in _OPTIONS_OUTSIDE_DIGEST
    )
    contents = [vars(data) | {"notes": None} for data in bands.values()]
    names = list(bands) if len(bands) > 1 else None
    return compute_digest(
        contents, names, None if members is None else members.to_numpy(), settings
    )


def _read_band(index: int, options: Namespace) -> Imaging:
    keywords: dict[str, Any] = {
        key: values[index % len(values)]
        for key in BAND_OPTIONS
        if (values := getattr(options, key))
    }
    path = options.images[index]
    try:
        return read_imaging(path, position=options.position, size=options.size, **keywords)
    except MissingWcsError:
        if not options.position_is_optional:
            raise
    return read_imaging(path, **keywords).noted("ra and dec were ignored: the image has no WCS.")


def _read_bands(options: Namespace) -> dict[str, Imaging]:
    bands: dict[str, Imaging] = {}
    file_names = [escape_file_name(path) for path in options.images]
    for index, (path, name) in enumerate(zip(options.images, file_names, strict=True)):
        if file_names.count(name) > 1:
            name = f"{index + 1}: {escape_file_name(path.parent)}"
        data = _read_band(index, options)
        bands[name] = data.aligned_to(next(iter(bands.values()), data))
    return bands


def _choose_pixels(
    bands: dict[str, Imaging], members: pd.DataFrame | None, options: Namespace
) -> Mapping[str, Imaging]:
    if coordinates := options.images_at:
        pairs = list(zip(coordinates[::2], coordinates[1::2], strict=True))
        bands = {name: data.with_positions(pairs) for name, data in bands.items()}
    if options.annulus:
        default_centre = next(iter(bands.values())).centre if options.position else (0, 0)
        (inner, outer), centre = options.annulus, options.centre or default_centre
        return {name: data.annulus(inner, outer, centre) for name, data in bands.items()}
    if options.mask and all(data.region[[0, -1]].mean() < 0.5 for data in bands.values()):
        # The mask outlines the lens. One that reaches the edges only cuts things out.
        return {
            name: data.with_centre(options.centre or data.centre) for name, data in bands.items()
        }
    return auto_mask(bands, options.lens_light != "none", options.centre, members)


def read_inputs(options: Namespace) -> Inputs:
    bands, members, notes = _read_bands(options), None, list(options.notes)
    if options.members:
        members = read_members(options.members, next(iter(bands.values())))
        notes += members.attrs["notes"]
    digest = compute_input_digest(bands, members, options)
    chosen = {
        name: data.cropped_to_mask()
        for name, data in _choose_pixels(bands, members, options).items()
    }
    if members is not None:
        galaxies = convert_to_ellipticities(members)
        chosen = {name: data.with_galaxies(galaxies) for name, data in chosen.items()}
    return Inputs(", ".join(bands), chosen, members, notes, digest)
