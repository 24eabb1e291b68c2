"""What a table's headings and cells mean: columns, synonyms, numbers and units."""

import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from astropy import units
from astropy.coordinates import Angle

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_GROUPED_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_SEXAGESIMAL = re.compile(r"[-+]?\d+([:hd°]\s*|\s+)\d+[:m' ].*")
_EAST_OF_NORTH = re.compile(
    r"(?i)\W*\b(e(ast)? (of|from) n(orth)?|n(orth)? (through|to) e(ast)?)\b"
)
_MISSING_VALUES = ("", "nan", "na", "n/a", "null", "-", "--", "...")
_UNIT_SPELLINGS = {
    r"\"|''|″|arc ?sec(ond)?s?": "arcsec", r"'|′|arc ?min(ute)?s?": "arcmin",
    r"°|deg(ree)?s?": "deg", r"rad(ian)?s?": "rad", r"sec(ond)?s?": "s", r"h(ou)?rs?": "h",
}  # fmt: skip


class Column(NamedTuple):
    unit: str | None = None  # to which its numbers are converted. None ignores a unit in the header
    synonyms: Sequence[str] = ()


RA_COLUMN = Column("deg", (
    "r_a", "radeg", "ra_icrs", "ra_hms", "ra_j2000", "raj2000", "alpha_j2000", "right_ascension", "lens_ra",
))  # fmt: skip
DEC_COLUMN = Column("deg", (
    "de", "decl", "dedeg", "decdeg", "de_icrs", "dec_icrs", "dec_dms", "dec_j2000", "dej2000", "decj2000",
    "delta_j2000", "declination", "lens_dec",
))  # fmt: skip


@dataclass(frozen=True)
class Row:
    location: str  # such as "line 3"
    cells: dict[str, str]  # the filled ones, by column
    error: str = ""  # why its cells cannot be assigned to columns


@dataclass
class Table:
    label: str
    columns: Mapping[str, Column]
    rows: list[Row] = field(default_factory=list)
    header_units: dict[str, str] = field(default_factory=dict)
    renamed_keys: set[str] = field(default_factory=set)  # columns that a synonym gave
    notes: list[str] = field(default_factory=list)
    decimal_marks: Collection[str] = "."  # those that its unambiguous numbers use

    def normalise_number(self, key: str, text: str) -> str:
        """Return a number with a decimal point and an ASCII sign. Other text is unchanged."""
        plain = text.replace("\N{MINUS SIGN}", "-")
        if not _NUMBER.fullmatch(plain):
            return text
        if _GROUPED_THOUSANDS.fullmatch(plain):
            mark = plain[-4]
            if set(self.decimal_marks or ".") != {mark}:
                thousands, decimal = plain.replace(mark, ""), plain.replace(",", ".")
                raise ValueError(f"{key} {text} could be {thousands} or {decimal}0: write either")
        return plain.replace(",", ".")

    def parse_number(self, key: str, text: str) -> float:
        """Return a cell's number in its column's unit, from the cell's own unit or the header's."""
        plain, target = text.replace("\N{MINUS SIGN}", "-"), self.columns[key].unit
        stated = self.header_units.get(key, "")
        if key in ("ra", "dec") and _SEXAGESIMAL.fullmatch(plain):
            is_hours = key == "ra" and not re.search("[d°]", plain) and spell_unit(stated) != "deg"
            return float(Angle(plain, "hourangle" if is_hours else "deg").deg)
        number = _NUMBER.match(plain)
        suffix = plain[number.end() :].strip() if number else ""
        if not number or (suffix and not _is_unit_of(suffix, target)):
            raise ValueError(f"{key} must be a number, not {text!r}")
        value = float(self.normalise_number(key, number[0]))
        if not target or not (stated := suffix or stated):
            return value
        if not _is_unit_of(stated, target):
            raise ValueError(f"{key} is in {stated!r}, which cannot be converted to {target}")
        return float(_parse_unit(stated, target).to(target, value))


def spell_unit(text: str) -> str:
    text = re.sub(r"\s*(/|per )\s*(px|pix(el)?)$", "", text.strip().lower())
    spellings = _UNIT_SPELLINGS.items()
    return next((unit for pattern, unit in spellings if re.fullmatch(pattern, text)), text)


def _parse_unit(text: str, target: str) -> Any:
    spelling = spell_unit(text)
    is_hour_angle = (spelling, target) == ("h", "deg")
    return units.Unit("hourangle" if is_hour_angle else spelling, parse_strict="silent")


def _is_unit_of(text: str, target: str | None) -> bool:
    return bool(target and _parse_unit(text, target).is_equivalent(target))


def parse_heading(heading: str, columns: Mapping[str, Column]) -> tuple[str | None, str, str]:
    """Return the column that "Pixel Scale (mas)" or "pixel_scale_mas" names, its name and its unit."""
    name, *brackets = re.split(r"[(\[]|[)\]]", heading)
    name = re.sub(r"[\s.-]+", "_", name.strip("# \t").lower()).strip("_")
    unit = re.sub(r"(?i)\W*\b(j2000|icrs)\b\W*", "", brackets[0]) if brackets else ""
    stem, _, suffix = name.rpartition("_")
    for key, column in columns.items():
        if name in (key, *column.synonyms):
            return key, name, _EAST_OF_NORTH.sub("", unit) if key == "position_angle" else unit
    for key, column in columns.items():
        is_unit = suffix in ("px", "pix", "pixel", "pixels") or _is_unit_of(suffix, column.unit)
        if stem in (key, *column.synonyms) and column.unit and is_unit:
            return key, stem, suffix
    return None, name, unit


def assign_columns(table: Table, headings: list[str]) -> list[str | None]:
    """Return the column of each heading, or None. A column's own name wins over a synonym."""
    parsed = [parse_heading(heading, table.columns) for heading in headings]
    names = {name for _, name, _ in parsed}
    keys = [None if name != key and key in names else key for key, name, _ in parsed]
    absent, ignored = sorted(table.columns.keys() - set(keys)), []
    for heading, key, (_, name, unit) in zip(headings, keys, parsed, strict=True):
        if key is None:
            # A misspelling seldom changes the first letter, where another word does: score, cores.
            candidates = [other for other in absent if other[0] == name[:1]]
            if similar := difflib.get_close_matches(name, candidates, cutoff=0.8):
                raise ValueError(
                    f"column {heading} is not read: if it means {similar[0]}, name it so"
                )
            ignored += [heading] if heading else []
            continue
        if keys.count(key) > 1:
            rivals = [
                other for other, other_key in zip(headings, keys, strict=True) if other_key == key
            ]
            raise ValueError(f"columns {' and '.join(rivals)} both give {key}: keep one")
        table.header_units[key] = unit
        if name != key:
            table.renamed_keys.add(key)
            table.notes.append(f"Column {heading} of {table.label} was read as {key}.")
    if ignored:
        table.notes.append(f"These columns of {table.label} were ignored: {', '.join(ignored)}.")
    return keys


def distribute_unit(words: list[str]) -> list[str]:
    """Give each of several numbers the unit that follows only the last, as in "600 1900 mas"."""
    *others, last = (word.replace("\N{MINUS SIGN}", "-") for word in words)
    if not (number := _NUMBER.match(last)) or not all(map(_NUMBER.fullmatch, others)):
        return words
    return [*(word + last[number.end() :] for word in others), last]


def select_cells(keys: list[str | None], cells: Sequence[str]) -> dict[str, str]:
    pairs = zip(keys, cells, strict=False)
    return {
        key: cell
        for key, cell in pairs
        if key and cell and (key == "name" or cell.lower() not in _MISSING_VALUES)
    }


def find_decimal_marks(rows: Sequence[Row]) -> set[str]:
    """Return the marks that are decimal in some cell, where they cannot group thousands."""
    words = {word for row in rows for cell in row.cells.values() for word in cell.split()}
    numbers = {word for word in words if _NUMBER.fullmatch(word)}
    text = "".join(word for word in numbers if not _GROUPED_THOUSANDS.fullmatch(word))
    return {mark for mark in ".," if mark in text}
