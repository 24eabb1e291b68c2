"""The two forms of a shape: e1 + i e2 = (1 - q) / (1 + q) exp(2 i angle)."""

from typing import Any

import numpy as np


def convert_ratio(value: Any) -> Any:
    """Map an axis ratio to the modulus of the ellipticity, or back: the map is its own inverse."""
    return (1 - value) / (1 + value)


def convert_to_components(modulus: Any, angle: Any, backend: Any = np) -> tuple[Any, Any]:
    """Return e1 and e2 for an `angle` in degrees. `backend` is NumPy or pytensor.tensor."""
    phase = backend.deg2rad(2 * angle)
    return modulus * backend.cos(phase), modulus * backend.sin(phase)


def convert_to_polar(first: Any, second: Any) -> tuple[Any, Any]:
    """Return the modulus of an ellipticity or a shear, and its angle from -90 to 90 degrees."""
    return np.hypot(first, second), np.degrees(np.arctan2(second, first)) / 2
