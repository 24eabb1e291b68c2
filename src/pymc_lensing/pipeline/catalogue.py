"""A catalogue of lenses: a name, an image and any options of `fit` in each row."""

import os
import re
import shlex
from argparse import Namespace
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from astropy.coordinates import SkyCoord

from pymc_lensing.data.files import split_selectors
from pymc_lensing.data.table_cells import DEC_COLUMN, RA_COLUMN, Column, Row, Table, distribute_unit
from pymc_lensing.data.tables import read_table
from pymc_lensing.data.validation import convert_quantity
from pymc_lensing.pipeline.options import (
    build_parser,
    check_options,
    find_contradictions,
    format_flag,
)

_OPTIONS = set(vars(build_parser().parse_args(["fit", "", "--out", ""])))
_OPTIONS -= {"command", "images", "out", "notes", "position_is_optional"}
_COLUMNS = dict.fromkeys(sorted(_OPTIONS), Column()) | {
    "name": Column(None, ("id", "object", "target", "lens_name", "lens_id", "object_id", "designation")),
    "image": Column(None, ("images", "file", "filename", "file_name", "path", "image_file", "image_path")),
    "noise": Column(None, ("noise_map", "noise_file", "noise_path", "rms", "rms_map", "sigma_map", "error_map")),
    "variance_map": Column(None, ("variance", "var_map")),
    "weight_map": Column(None, ("weight_file", "wht", "ivar", "invvar")),
    "exposure_time": Column("s", ("exptime", "exp_time", "exposure", "texp", "t_exp")),
    "psf": Column(None, ("psf_file", "psf_path", "psf_image")),
    "psf_fwhm": Column("arcsec", ("fwhm", "seeing")),
    "pixel_scale": Column("arcsec", ("pixscale", "pixelscale", "pix_scale", "pixel_size", "plate_scale")),
    "mask": Column(None, ("mask_file", "mask_path", "regions")),
    "members": Column(None, ("members_file",)),
    "position": Column("deg"),
    "ra": RA_COLUMN,
    "dec": DEC_COLUMN,
    "size": Column("arcsec", ("cutout_size",)),
    "centre": Column("arcsec", ("center",)),
    "images_at": Column("arcsec"),
    "annulus": Column("arcsec"),
    "nfw_scale_radius": Column("arcsec"),
    "z_lens": Column(None, ("zl", "z_l", "zlens", "zd", "z_d", "lens_z", "lens_redshift", "redshift_lens")),
    "z_source": Column(None, ("zs", "z_s", "zsource", "z_src", "source_z", "source_redshift", "redshift_source")),
}  # fmt: skip
_FILE_KEYS = ("image", "noise", "variance_map", "weight_map", "psf", "mask", "members")
_WORD_KEYS = (
    "noise_kind",
    "psf_kind",
    "mask_means",
    "lens",
    "source",
    "lens_light",
    "method",
    "overwrite",
)
_PAIRS = {"position": ("ra", "dec"), "redshifts": ("z_lens", "z_source")}
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def _format_number(number: float) -> str:
    """An integer option takes 3.0 too, as a spreadsheet may write it."""
    return repr(number).removesuffix(".0")


@dataclass(frozen=True)
class Entry:
    row: Row
    table: Table
    defaults: Mapping[str, str]
    catalogue_directory: Path
    output_directory: Path
    shares_image: bool = False  # with another row

    @property
    def cells(self) -> dict[str, str]:
        return self.row.cells

    @property
    def name(self) -> str:
        return self.cells["name"]

    def _find_file(self, text: str) -> Path | None:
        """Look beside the catalogue, and then in the working directory."""
        directories = self.catalogue_directory, Path.cwd()
        paths = (directory / os.path.expanduser(text) for directory in directories)
        return next((path for path in paths if split_selectors(path)[0].is_file()), None)

    def _split_files(self, table: Table, key: str, cell: str) -> list[str]:
        cell = cell if self._find_file(cell) else cell.replace("\\", "/")
        try:
            words = [cell] if self._find_file(cell) else shlex.split(cell)
        except ValueError:  # an apostrophe in the name of an absent file
            words = [cell]
        return [str(self._find_file(word) or table.normalise_number(key, word)) for word in words]

    def _split_cell(self, table: Table, key: str, cell: str) -> list[str]:
        """Return a cell's values as the command line takes them."""
        if key in _FILE_KEYS:
            return self._split_files(table, key, cell)
        if key in _WORD_KEYS:
            return re.sub(r"\s*\+\s*", "+", cell).lower().replace(",", " ").split()
        if key in ("seed", "cores", "max_blobs") and cell.isdecimal():
            return [cell]  # a float would round a long seed
        words = [cell]
        if key not in ("ra", "dec"):
            # A comma separates values if a space follows it, or if they have decimal points.
            spaced = re.sub("," if cell.count(".") > 1 else r",\s", " ", cell.strip("()[]"))
            words = distribute_unit(re.split(r"\s+(?=[-+−.\d])", spaced.strip()))
        if key == "position" and len(words) == 2 and re.search(r"\d[:hd]\d", cell):
            return [
                _format_number(table.parse_number(*pair))
                for pair in zip(_PAIRS[key], words, strict=True)
            ]
        return [_format_number(table.parse_number(key, word)) for word in words]

    def _merge_columns(self, values: dict[str, list[str]], notes: list[str]) -> None:
        """Replace the columns that are not options of `fit` by the options that they stand for."""
        for option, keys in _PAIRS.items():
            parts = [word for key in keys for word in values.pop(key, [])]
            if len(parts) == 2 and option not in values:
                values[option] = parts
            elif len(parts) == 1 and option == "position" and option not in values:
                raise ValueError("it needs both ra and dec, or neither")
            elif parts and parts != values.get(option):
                cause = f"{option} is given" if option in values else "only one is given"
                notes.append(f"{' and '.join(keys)} were ignored: {cause}.")
        for kind in ("variance", "weight"):
            if files := values.pop(f"{kind}_map", None):
                if "noise" in values:
                    notes.append(f"{kind}_map was ignored: noise is given.")
                else:
                    values |= {"noise": files, "noise_kind": [kind]}
        if {"psf", "psf_fwhm"} <= values.keys() and "psf_fwhm" in self.table.renamed_keys:
            del values["psf_fwhm"]
            notes.append("The seeing was ignored: psf is given.")

    def _parse_values(self, values: Mapping[str, list[str]]) -> Namespace:
        arguments = ["fit", "--out", str(self.output_directory)]
        for key, words in values.items():
            if flags := [word for word in words if re.match(r"-(?![\d.])", word)]:
                raise ValueError(f"{key} cannot be {flags[0]!r}")
            if key == "overwrite":
                if (is_set := _BOOLEANS.get(" ".join(words))) is None:
                    raise ValueError(f"overwrite must be true or false, not {' '.join(words)!r}")
                arguments += ["--overwrite"] if is_set else []
            elif key != "image":
                arguments += [format_flag(key), *words]
        arguments[1:1] = values["image"]
        return build_parser().parse_args(arguments)

    def options(self) -> Namespace:
        """Return the row as the options of `fit`. A default that the row contradicts is dropped."""
        if self.row.error or "image" not in self.cells:
            raise ValueError(self.row.error or "column image is empty")
        notes, plain_table = list(self.table.notes), Table("defaults", _COLUMNS)
        values = {
            key: self._split_cell(self.table, key, cell)
            for key, cell in self.cells.items()
            if key != "name"
        }
        self._merge_columns(values, notes)
        defaults = {
            key: self._split_cell(plain_table, key, cell) for key, cell in self.defaults.items()
        }
        contradicted = dict(find_contradictions(self._parse_values(defaults | values)))
        kept = {key: words for key, words in defaults.items() if key not in contradicted}
        options = self._parse_values(kept | values)
        check_options(options)
        if self.shares_image and options.size is not None and options.position is None:
            raise ValueError(
                "it has a size but no position, and another row has the same image: give ra and dec"
            )
        options.notes = notes
        # Without a size, ra and dec may only describe the lens, in an image that is already cut out.
        options.position_is_optional = "position" not in self.cells and options.size is None
        return options


def sanitise_directory_name(name: str) -> str:
    """Return one plain part of a path, whatever `name` holds."""
    plain = re.sub(r"[^\w+.-]|^[.+-]|\.$", "_", name)[:100]
    plain = plain.encode()[:240].decode(errors="ignore")
    return f"{plain}_" if plain.lower() == "results.csv" else plain


def _format_default(key: str, value: Any) -> str:
    if key not in _OPTIONS:
        raise TypeError(f"fit has no option {key}")
    if isinstance(value, SkyCoord):
        value = [value.icrs.ra.deg, value.icrs.dec.deg]
    value = convert_quantity(
        key, value, _COLUMNS[key].unit or ("mag" if "magnitude" in key else "")
    )
    if isinstance(value, list | tuple | np.ndarray):
        words = map(str, np.ravel(np.array(value, object)))
        return shlex.join(words) if key in _FILE_KEYS else " ".join(words)
    return str(value)


def read_catalogue(file: Any, output_directory: Path, defaults: Mapping[str, Any]) -> list[Entry]:
    """`defaults` are options for the rows that leave them empty."""
    cells = {
        key: _format_default(key, value) for key, value in defaults.items() if value is not None
    }
    table = read_table(file, "catalogue", _COLUMNS, [("name", "image")])
    if not table.rows:
        raise ValueError(f"{table.label} lists no lens")
    entries: dict[str, Entry] = {}
    catalogue_directory = Path(os.path.expanduser(file)).absolute().parent
    images = [os.path.normpath(row.cells.get("image", "")) for row in table.rows]
    row_counts = Counter(images)
    for row, image in zip(table.rows, images, strict=True):
        if "name" not in row.cells:
            raise ValueError(f"{table.label}, {row.location}: column name is empty")
        name = sanitise_directory_name(row.cells["name"])
        if earlier := entries.get(name.lower()):
            locations = f"{earlier.row.location} and {row.location}"
            raise ValueError(f"{table.label}, {locations}: both would be saved as {name}")
        entries[name.lower()] = Entry(
            row, table, cells, catalogue_directory, output_directory / name, row_counts[image] > 1
        )
    return list(entries.values())
