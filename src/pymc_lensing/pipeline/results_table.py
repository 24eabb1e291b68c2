"""results.csv: a row for each lens and model of a batch."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from pymc_lensing.data.writing import write_file_atomically
from pymc_lensing.pipeline.catalogue import sanitise_directory_name

type Row = dict[str, Any]

_FIRST_COLUMNS = ["name", "model", "status", "problems"]
_SCORES = ("log_evidence", "log_evidence_error", "probability", "decisive", "reduced_chi2")


def convert_summary_to_rows(summary: Mapping[str, Any]) -> list[Row]:
    rows = []
    for model, fit in summary["models"].items():
        status = "has problems" if fit["problems"] else "trusted"
        row = {"model": model, "status": status, "problems": " ".join(fit["problems"])}
        row |= {key: fit[key] for key in _SCORES}
        for key, statistics in fit["parameters"].items():
            row |= {key: statistics["mean"], f"{key}_sd": statistics["sd"]}
        rows.append(row)
    return rows


def build_failure_rows(location: str, cause: str) -> list[Row]:
    problem = " ".join(f"{location.capitalize()}: {cause}".split())
    return [{"status": "failed", "problems": problem.encode(errors="backslashreplace").decode()}]


def build_frame(rows_by_name: Mapping[str, list[Row]]) -> pd.DataFrame:
    blank_row = dict.fromkeys(_FIRST_COLUMNS, "")
    records = [
        blank_row | row | {"name": name} for name, rows in rows_by_name.items() for row in rows
    ]
    return pd.DataFrame(records, columns=None if records else _FIRST_COLUMNS)


def _escape_formula(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from taking text for a formula."""
    return re.sub(r"^(?=[=+@\t\r-])", "'", text)


def _read_rows(path: Path, overwrite: bool) -> dict[str, list[Row]]:
    if not path.exists():
        return {}
    try:
        frame = pd.read_csv(path, dtype=str, keep_default_na=False)
    except ValueError:
        frame = pd.DataFrame()
    if list(frame.columns[: len(_FIRST_COLUMNS)]) == _FIRST_COLUMNS:
        return {
            str(name): rows.to_dict("records") for name, rows in frame.groupby("name", sort=False)
        }
    if overwrite:
        return {}
    raise FileExistsError(
        f"{path} is damaged, or is not a batch's table: move it, or pass --overwrite"
    )


def _select_user_cells(row: Row) -> Row:
    """Return the cells of columns that a batch does not write. Each quantity has an _sd column."""
    quantities = {key.removesuffix("_sd") for key in row if key.endswith("_sd")} & row.keys()
    own_keys = {*_FIRST_COLUMNS, *_SCORES, *quantities, *(f"{key}_sd" for key in quantities)}
    return {key: cell for key, cell in row.items() if key not in own_keys}


class ResultsTable:
    """The file's rows, of which only a successful fit replaces those of an earlier success."""

    def __init__(self, path: Path, names: list[str], overwrite: bool) -> None:
        self._path, self._has_changed = path, False
        self._rows_by_name = _read_rows(path, overwrite)
        for name in names:  # new lenses follow in the catalogue's order
            self._rows_by_name.setdefault(_escape_formula(name), [])

    def update_lens(self, name: str, rows: list[Row]) -> bool:
        """Return whether `rows` were taken. Rows of other models stay while their results exist."""
        earlier_rows = self._rows_by_name[key := _escape_formula(name)]
        if rows[0]["status"] == "failed" and any(row["status"] != "failed" for row in earlier_rows):
            return False
        directory = self._path.parent / sanitise_directory_name(name)
        models = {row.get("model") for row in rows}
        kept, replaced = [], {}
        for row in earlier_rows:
            if (model := row.get("model")) not in models and (directory / f"{model}.nc").is_file():
                kept.append(row)
            else:
                replaced[model] = _select_user_cells(row)
        # A new model inherits the user's cells of a row that has no successor.
        orphaned = next((cells for model, cells in replaced.items() if model not in models), {})
        merged = [row | replaced.get(row.get("model"), orphaned) | row for row in rows]
        self._rows_by_name[key], self._has_changed = kept + merged, True
        return True

    def save(self) -> None:
        if self._has_changed:
            with write_file_atomically(self._path) as file:
                build_frame(self._rows_by_name).to_csv(file, index=False)
            self._has_changed = False
