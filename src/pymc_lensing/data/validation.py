"""Conversions of users' arguments, with errors that name the argument."""

import math
from typing import Any

import numpy as np
from astropy import units
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Ints = NDArray[np.int64]
type Flags = NDArray[np.bool_]


def convert_quantity(name: str, value: Any, unit: Any) -> Any:
    """Return `value` with each astropy quantity in it converted to a plain number of `unit`.

    A value with no unit is returned unchanged. A unit such as arcsec/pixel counts as arcsec.
    """
    if isinstance(value, list | tuple):
        return [convert_quantity(name, item, unit) for item in value]
    if not isinstance(getattr(value, "unit", None), units.UnitBase | units.FunctionUnitBase):
        return value
    quantity = units.Quantity(value, subok=True)
    if isinstance(quantity.unit, units.FunctionUnitBase):
        if unit == "mag" and quantity.unit.is_equivalent(units.ABmag):
            unit = units.ABmag
    elif (quantity.unit * units.pixel).is_equivalent(unit):
        quantity = quantity * units.pixel
    if not quantity.unit.is_equivalent(unit):
        expected = f"a unit that converts to {unit}" if str(unit) else "no unit"
        raise ValueError(f"{name} must have {expected}, but has the unit '{value.unit}'")
    return quantity.to_value(unit)


def validate_positive_number(name: str, value: Any, unit: str = "") -> float:
    """Return `value` as a finite float above zero, in `unit`."""
    converted = convert_quantity(name, value, unit)
    try:
        number = float(converted)
    except TypeError, ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError(f"{name} must be a positive number, not {value!r}")
    return number


def validate_integer(name: str, value: Any, minimum: int, maximum: float = math.inf) -> int:
    if not isinstance(value, int | np.integer) or not minimum <= value <= maximum:
        span = f"from {minimum} to {maximum}" if maximum < math.inf else f"of at least {minimum}"
        raise ValueError(f"{name} must be an integer {span}, not {value!r}")
    return int(value)


def validate_choice[T](name: str, value: T, *choices: T) -> T:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value


def validate_point(name: str, value: Any) -> tuple[float, float]:
    """Return `value` as finite x and y, in arcsec."""
    point = np.asarray(convert_quantity(name, value, "arcsec"), float)
    if point.shape != (2,) or not np.isfinite(point).all():
        raise ValueError(f"{name} must be a finite x and y, in arcsec, not {value!r}")
    return float(point[0]), float(point[1])


def convert_to_2d_array(name: str, array: Any) -> Floats:
    """Return a float64 copy of a 2-D array, without its unit and with NaN where it was masked."""
    try:
        masked = np.ma.asarray(array, dtype=np.float64)
        plane = np.array(np.ma.filled(masked, np.nan).view(np.ndarray), order="C")
    except TypeError, ValueError:
        raise ValueError(f"{name} must be an array of numbers") from None
    if plane.ndim > 2:
        plane = plane.squeeze()
    if plane.ndim != 2 or not plane.size:
        raise ValueError(f"{name} must be a 2-D array, but has shape {plane.shape}")
    return plane
