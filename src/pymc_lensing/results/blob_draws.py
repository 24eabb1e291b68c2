"""Blobs and clumps over posterior draws, in forms that ignore their labels."""

from typing import Any

import numpy as np
import xarray as xr
from scipy import special

from pymc_lensing.data.validation import Flags, Floats
from pymc_lensing.inference.joint_density import BlobLayout
from pymc_lensing.models.band import Band
from pymc_lensing.models.copying import get_lens_systems
from pymc_lensing.models.lens_system import LensSystem
from pymc_lensing.models.mass.base import ROW_FIELDS
from pymc_lensing.sampling.parameter_vector import ParameterVector, find_free_ancestors

_DRAWS = ("chain", "draw")


def draw_counts(vector: ParameterVector, points: Floats, rng: np.random.Generator) -> Floats:
    """Return the draws of a sampler that had the counts summed out, with each drawn given the data."""
    for system in get_lens_systems(vector.model):
        for part, weights in zip(system.blob_priors, system.build_count_weights()[1], strict=True):
            probabilities = special.softmax(
                vector.evaluate_tensors({"": weights}, points)[""], axis=1
            )
            points[:, vector.get_input_indices([part.count])[0]] = rng.multinomial(
                1, probabilities
            ).argmax(axis=1)
    return points


def _describe_clumps(band: Band, table: Floats, is_active: Flags) -> dict[str, Any]:
    """Return all clumps, and in each draw that whose convergence on the arcs is greatest, or NaN."""
    weights = band.arrays.frame_weights
    pixels = np.random.default_rng(0).choice(len(weights), 200, p=weights)
    arcs = [1, 1j] @ band.data.coordinates[:, band.data.mask][:, pixels]
    clumps = dict(zip(ROW_FIELDS, np.moveaxis(table, -1, 0), strict=True))
    positions, cores = (clumps["x"] + 1j * clumps["y"])[..., None], clumps["core"][..., None]
    squared_distances = abs(positions - arcs) ** 2 + cores**2 + band.data.pixel_scale**2
    strengths = is_active * clumps["einstein_radius"] ** 2 * (1 / squared_distances).mean(axis=-1)
    strongest = strengths.argmax(axis=-1, keepdims=True)
    columns = {
        key: np.where(is_active, clumps[key], np.nan) for key in ("x", "y", "einstein_radius")
    }
    summary = {
        f"clump_{key}": (_DRAWS, np.take_along_axis(values, strongest, -1)[..., 0])
        for key, values in columns.items()
    }
    return {
        "every_clump": ((*_DRAWS, "slot", "x_y_radius"), np.stack(list(columns.values()), axis=-1)),
        **summary,
    }


def move_blob_variables(
    system: LensSystem,
    layout: BlobLayout,
    idata: xr.DataTree,
    vector: ParameterVector,
    points: Floats,
) -> dict[str, Any]:
    """Move each blob's variables out of the posterior group, and return what ignores labels.

    Labels switch and slots lie empty, so summaries of those variables would mean nothing.
    """
    part, model, counts = layout.part, vector.model, points[..., layout.count_index].astype(int)
    posterior, is_active = (
        idata.children["posterior"].to_dataset(),
        np.arange(part.max_blobs) < counts[..., None],
    )
    named = [v for v in model.free_RVs + model.deterministics if v.name in posterior]
    blobs = posterior[
        [v.name for v in named if set(layout.variables) & set(find_free_ancestors(model, [v]))]
    ]
    for name, values in blobs.items():
        if values.shape[2:3] == (part.max_blobs,):
            blobs[name] = values.where(xr.DataArray(is_active, dims=values.dims[:3]))
    posterior = posterior.drop_vars(list(blobs))
    unused = set(posterior.dims) - {dim for v in posterior.values() for dim in v.dims}
    idata["posterior"] = posterior.drop_dims(unused).assign(
        {f"{part.full_name}::count": (_DRAWS, counts)}
    )
    idata["blobs"] = blobs.merge(
        idata.children["blobs"].to_dataset() if "blobs" in idata.children else {}
    )
    probabilities = np.bincount(counts.ravel(), minlength=part.max_blobs + 1) / counts.size
    if layout.is_light:
        return {"count_probability": ("count", probabilities), "blob_count": (_DRAWS, counts)}
    table = vector.evaluate_tensors({"": part.tables[0]}, points)[""]
    summary = {
        "clump_count_probability": ("clumps", probabilities),
        "clump_count": (_DRAWS, counts),
    }
    return summary | _describe_clumps(system.bands[0], table, is_active)
