"""The table of a group's galaxies."""

from typing import Any

import numpy as np
import pandas as pd

from pymc_lensing.data.astrometry import locate_position
from pymc_lensing.data.ellipticity import convert_ratio, convert_to_components, convert_to_polar
from pymc_lensing.data.imaging import Imaging
from pymc_lensing.data.table_cells import DEC_COLUMN, RA_COLUMN, Column
from pymc_lensing.data.tables import read_table
from pymc_lensing.data.validation import Floats

MAX_MEMBERS = 200
_COLUMNS = {
    "x": Column("arcsec", ("dx", "x_offset", "centre_x", "center_x")),
    "y": Column("arcsec", ("dy", "y_offset", "centre_y", "center_y")),
    "axis_ratio": Column(None, ("q", "b/a", "ba", "b_over_a", "axial_ratio")),
    "angle": Column("deg", ("theta", "phi", "theta_image", "orientation")),
    "ra": RA_COLUMN,
    "dec": DEC_COLUMN,
    "ellipticity": Column(None, ("ellip", "ell", "eps")),
    "position_angle": Column("deg", ("pa", "theta_j2000")),
    "e1": Column(),
    "e2": Column(),
}
_NOTES = {
    "ellipticity": "The members' ellipticity was read as 1 - b/a.",
    "position_angle": "The members' position angle was read as east of north.",
}


def _require_wcs(data: Imaging | None, columns: str, alternative: str) -> Imaging:
    if data is None or data.wcs is None:
        raise ValueError(
            f"{columns} can be read only with an image that has a WCS, as by "
            f"pl.read_members(members, data). Otherwise give {alternative}"
        )
    return data


def _convert_position(values: dict[str, float], data: Imaging | None) -> tuple[float, float]:
    if {"x", "y"} <= values.keys():
        return values.pop("x"), values.pop("y")
    if not {"ra", "dec"} <= values.keys():
        raise ValueError("it needs both x and y, in arcsec, or both ra and dec")
    data = _require_wcs(data, "ra and dec", "x and y, in arcsec from the image's centre")
    x, y = data.to_arcsec(*locate_position(data.wcs, (values.pop("ra"), values.pop("dec"))))
    return x, y


def _convert_shape(values: dict[str, float], data: Imaging | None) -> tuple[float, float]:
    """Return the axis ratio and the angle, or NaN for both. Each value that is used is removed."""
    axis_ratio, angle = values.pop("axis_ratio", np.nan), values.pop("angle", np.nan)
    if np.isnan(axis_ratio) and "ellipticity" in values:
        axis_ratio = 1 - values.pop("ellipticity")
    if np.isnan([axis_ratio, angle]).all() and {"e1", "e2"} <= values.keys():
        modulus, angle = convert_to_polar(values.pop("e1"), values.pop("e2"))
        axis_ratio = convert_ratio(modulus)
    if np.isnan(angle) and "position_angle" in values:
        data = _require_wcs(data, "position_angle", "angle, counter-clockwise from +x")
        radians = np.radians(values.pop("position_angle"))
        x, y = np.linalg.solve(data.compute_east_north(), [np.sin(radians), np.cos(radians)])
        angle = np.degrees(np.arctan2(y, x)) % 180
    if not (np.isnan(axis_ratio) or 0.05 <= axis_ratio <= 1):
        raise ValueError(f"axis_ratio must lie between 0.05 and 1, not {axis_ratio:g}")
    if np.isfinite(axis_ratio) != np.isfinite(angle) and axis_ratio != 1:
        raise ValueError("it needs both axis_ratio and angle, or neither")
    return axis_ratio, 0.0 if axis_ratio == 1 else angle


def read_members(members: Any, data: Imaging | None = None) -> pd.DataFrame:
    """Read the positions and shapes of a group's galaxies, for `Group`.

    Parameters
    ----------
    members : path, table or array
        From 1 to 200 rows, the primary first. A position is x and y in arcsec, or ra and dec.
        An optional shape is e1 and e2, or axis_ratio (or ellipticity = 1 - b/a) with angle (or
        position_angle, east of north) in degrees. An array's columns are those of the result.
    data : Imaging, optional
        The first band. Its WCS is required for the columns ra, dec and position_angle.

    Returns
    -------
    pandas.DataFrame
        The columns x and y in arcsec, axis_ratio, and angle in degrees counter-clockwise from +x.
        An unknown shape is NaN. `attrs["notes"]` names the ignored and converted columns.
    """
    table = read_table(members, "members", _COLUMNS, [("x", "y"), ("ra", "dec")])
    if not 1 <= len(table.rows) <= MAX_MEMBERS:
        raise ValueError(f"members must have from 1 to {MAX_MEMBERS} rows, not {len(table.rows)}")
    shapes: dict[tuple[float, float], tuple[float, float]] = {}
    used_keys: set[str] = set()
    for row in table.rows:
        try:
            if row.error:
                raise ValueError(row.error)
            values = {key: table.parse_number(key, cell) for key, cell in row.cells.items()}
            if (position := _convert_position(values, data)) in shapes:
                raise ValueError("an earlier member has the same x and y")
            shapes[position] = _convert_shape(values, data)
        except ValueError as error:
            raise ValueError(f"{table.label}, {row.location}: {error}") from None
        used_keys |= row.cells.keys() - values.keys()
    notes = table.notes + [note for key, note in _NOTES.items() if key in used_keys]
    if unused_keys := {key for row in table.rows for key in row.cells} - used_keys:
        notes.append(
            f"These columns of {table.label} were not needed: {', '.join(sorted(unused_keys))}."
        )
    rows = [position + shape for position, shape in shapes.items()]
    frame = pd.DataFrame(rows, columns=list(_COLUMNS)[:4])
    frame.attrs["notes"] = notes
    return frame


def convert_to_ellipticities(members: pd.DataFrame) -> Floats:
    """Return rows of x, y, e1 and e2. A member of unknown shape is round."""
    x, y, q, angle = members.fillna({"axis_ratio": 1.0, "angle": 0.0}).to_numpy().T
    return np.column_stack([x, y, *convert_to_components(convert_ratio(q), angle)])
