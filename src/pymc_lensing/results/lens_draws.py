"""The lens's parameters and a group's members over posterior draws."""

import json
from typing import Any

import numpy as np
import pytensor.tensor as pt
import xarray as xr

from pymc_lensing.data.ellipticity import convert_ratio, convert_to_polar
from pymc_lensing.data.validation import Floats, Ints
from pymc_lensing.models.lens_system import LensSystem
from pymc_lensing.models.mass.base import ROW_FIELDS, Mass
from pymc_lensing.models.mass.group import Group
from pymc_lensing.ops.deflection import ABSENT
from pymc_lensing.results.geometry import unwrap_angles
from pymc_lensing.sampling.parameter_vector import ParameterVector

_DRAWS = ("chain", "draw")
_MIN_SEPARATED_VARIANCE = 0.9  # the fraction that lies between two modes; a uniform gives 0.75


def _is_single_profile(part: Mass) -> bool:
    if part.max_blob_counts or isinstance(part, Group):
        return False
    return bool(part.parameters or not part.build_table())


def find_largest_mode(points: Floats) -> Ints:
    """Return the rows on the larger side of every wide gap in one coordinate (Otsu's criterion)."""
    ordered, count = np.sort(points, axis=0), len(points)
    lower_counts = np.arange(1, count)[:, None]
    sums = np.cumsum(ordered - points.mean(axis=0), axis=0)[:-1]
    fractions = sums**2 / (lower_counts * (count - lower_counts) * (points.var(axis=0) + 1e-300))
    fractions[np.diff(ordered, axis=0) == 0] = 0
    if count < 20 or not fractions.max(initial=0) > _MIN_SEPARATED_VARIANCE:
        return np.arange(count)
    row, column = np.unravel_index(fractions.argmax(), fractions.shape)
    is_lower = points[:, column] <= ordered[row, column]
    rows = np.flatnonzero(is_lower if is_lower.mean() > 0.5 else ~is_lower)
    return rows[find_largest_mode(points[rows])]


def _describe_profiles(lens: Mass, vector: ParameterVector, points: Floats) -> str:
    """Return the mean over `points` of each profile's parameters, as `fitted_lens` reads them."""
    profiles = []
    for part in lens.parts:
        if _is_single_profile(part):
            tensors = {
                key: value
                for key, value in part.parameters.items()
                if key not in ("axis_ratio", "angle")
            }
            draws = vector.evaluate_tensors(tensors, points)
            means = {key: float(values.mean()) for key, values in draws.items() if values.ndim == 1}
            profiles.append((type(part).__name__, part.name, means))
        elif table := part.build_table():
            draws = vector.evaluate_tensors(
                {"kinds": pt.as_tensor(table.kinds), "rows": table.rows}, points
            )
            for number, row in enumerate(
                draws["rows"].mean(axis=0)[draws["kinds"][0] != ABSENT], 1
            ):
                profiles.append(
                    ("NIE", f"{part.name}{number}", dict(zip(ROW_FIELDS, row, strict=True)))
                )
    return json.dumps(profiles)


def _describe_members(group: Group, vector: ParameterVector, points: Floats) -> dict[str, Any]:
    tensors = {
        key: group.parameters[key] + np.zeros(len(group.members))
        for key in ROW_FIELDS
        if key != "core"
    }
    draws = vector.evaluate_tensors(tensors, points)
    draws["axis_ratio"] = convert_ratio(np.hypot(draws.pop("e1"), draws.pop("e2")))
    return {f"member_{key}": ((*_DRAWS, "member"), values) for key, values in draws.items()}


def _compute_polar_forms(draws: dict[str, Floats]) -> dict[str, Floats]:
    forms: dict[str, Floats] = {}
    if {"e1", "e2"} <= draws.keys():
        modulus, angle = convert_to_polar(draws["e1"], draws["e2"])
        forms |= {"angle": unwrap_angles(angle), "axis_ratio": convert_ratio(modulus)}
    if {"gamma1", "gamma2"} <= draws.keys():
        modulus, angle = convert_to_polar(draws["gamma1"], draws["gamma2"])
        forms |= {"shear": modulus, "shear_angle": unwrap_angles(angle)}
    return forms


def describe_lens(
    system: LensSystem, vector: ParameterVector, points: Floats, typical_point: Floats
) -> tuple[xr.Dataset, dict[str, Floats]]:
    """Return the primary's and the shear's parameters, and polar forms of all parts' for the posterior."""
    lens, posterior_forms = xr.Dataset(), dict[str, Floats]()
    for part in filter(_is_single_profile, system.lens.parts):
        scalars = {key: value for key, value in part.parameters.items() if not value.ndim}
        forms = _compute_polar_forms(draws := vector.evaluate_tensors(scalars, points))
        posterior_forms |= {
            f"{part.full_name}::{key}": values
            for key, values in forms.items()
            if np.ptp(values) > 0
        }
        if part in (system.primary_lens, system.lens.find_part_with("gamma1")):
            lens = lens.assign({key: (_DRAWS, values) for key, values in (draws | forms).items()})
    if groups := [part for part in system.lens.parts if isinstance(part, Group)]:
        lens = lens.assign(_describe_members(groups[0], vector, points))
    # Clumps have no mean, and the rest of the lens must match the clumps that are kept.
    averaged = typical_point[None]
    if not system.lens.has_clumps:
        parameters = [value for part in system.lens.parts for value in part.parameters.values()]
        flat = points.reshape(-1, vector.size)
        averaged = flat[find_largest_mode(flat[:, vector.find_ancestor_indices(parameters)])]
    return lens.assign_attrs(
        parts=_describe_profiles(system.lens, vector, averaged)
    ), posterior_forms


def compute_ring_integral(system: LensSystem, vector: ParameterVector, points: Floats) -> Floats:
    """Return the convergence summed over the circle of the primary's Einstein radius, by Gauss's theorem."""
    if (primary := system.primary_lens) is None:
        return np.full(len(points), np.nan)
    radius, angles = primary.parameters["einstein_radius"], np.linspace(0, 2 * np.pi, 128, False)
    centre = pt.stack([pt.as_tensor(primary.parameters.get(key, 0.0)) for key in "xy"])
    outward = np.array([np.cos(angles), np.sin(angles)])
    circle = centre[:, None] + radius * outward
    total = (
        ((circle - system.lens.trace_rays(circle)) * outward).sum(axis=0).mean() * np.pi * radius
    )
    return vector.evaluate_tensors({"total": total}, points)["total"]
