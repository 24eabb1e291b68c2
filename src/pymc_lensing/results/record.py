"""Turning draws into an ArviZ result that holds all that later analysis needs."""

import json
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from arviz_base import dict_to_dataset
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants, find_observations

from pymc_lensing.data.validation import Floats
from pymc_lensing.inference.fit import FitResult
from pymc_lensing.inference.joint_density import BlobLayout
from pymc_lensing.models.copying import get_lens_systems
from pymc_lensing.models.pixels.grid import SourceGrid
from pymc_lensing.results import checks
from pymc_lensing.results.blob_draws import move_blob_variables
from pymc_lensing.results.lens_draws import compute_ring_integral, describe_lens
from pymc_lensing.results.nested import describe_nested_samples
from pymc_lensing.results.reconstruction import RENDERED_DRAW_COUNT, reconstruct_system
from pymc_lensing.results.stored import FORMAT
from pymc_lensing.sampling.parameter_vector import ParameterVector
from pymc_lensing.sampling.smc.tempering import Run
from pymc_lensing.sampling.thread_pool import ThreadPool


def _describe_grid(grid: SourceGrid) -> dict[str, Any]:
    mesh = {
        "mesh_points": (("mesh_point", "xy"), grid.mesh.points),
        "mesh_triangles": (("triangle", "corner"), grid.mesh.triangles),
        "mesh_nodes": len(grid.mesh),
    }
    if (scan := grid.scan) is None:
        return mesh
    return mesh | {
        "scan_nodes": ("candidate", [len(candidate) for candidate in scan.candidates]),
        "scan_splitting": ("candidate", [candidate.splitting for candidate in scan.candidates]),
        "scan_weight": ("weight_step", scan.weights),
        "scan_log_evidence": (
            ("candidate", "weight_step"),
            scan.log_evidence_ratios - scan.log_evidence_ratios.max(),
        ),
    }


def _find_typical_index(points: Floats, layouts: list[BlobLayout]) -> int:
    """Return the draw nearest the median, leaving out the blobs, whose labels switch."""
    points = np.delete(
        points, [index for layout in layouts for index in layout.indices.ravel()], axis=1
    )
    offsets = (points - np.median(points, axis=0)) / (points.std(axis=0) + 1e-300)
    return int(np.argmin((offsets**2).sum(axis=1)))


def add_lensing(
    idata: xr.DataTree,
    vector: ParameterVector,
    points: Floats,
    rng: np.random.Generator,
    pool: ThreadPool,
    stored_grids: Mapping[Any, Any] | None = None,
) -> None:
    """Add the `lensing` group and the problems. `points` has shape (chain, draw, size)."""
    flat, systems = points.reshape(-1, vector.size), get_lens_systems(vector.model)
    layouts = {
        part: BlobLayout.build(vector, part) for system in systems for part in system.blob_priors
    }
    typical_index = _find_typical_index(flat, list(layouts.values()))
    rendered = flat[np.append(typical_index, rng.permutation(len(flat))[: RENDERED_DRAW_COUNT - 1])]
    if systems:
        idata["lensing"] = xr.Dataset(attrs={"format": FORMAT})
    for index, system in enumerate(systems):
        lens, polar_forms = describe_lens(system, vector, points, flat[typical_index])
        for name, draws in polar_forms.items():
            if name not in idata["posterior"]:  # a sampled angle stays as it is
                idata["posterior"][name] = xr.Variable(("chain", "draw"), draws)
        grids = system.get_grids(stored_grids)
        curves, bands = reconstruct_system(system, grids, vector, rendered, rng, pool)
        for part in system.blob_priors:
            curves = curves.assign(
                move_blob_variables(system, layouts[part], idata, vector, points)
            )
        curves["ring_integral"] = "rendered", compute_ring_integral(system, vector, rendered)
        if (reference := system.bands[0].data).wcs is not None:
            curves["east_north"] = ("sky_axis", "xy"), reference.compute_east_north()
        lens.attrs.update(
            lens=repr(system.lens),
            source=type(system.source).__name__,
            noise_model=type(system.noise_model).__name__,
            noise_has_floor=int(system.noise_model.has_floor),
            search_log=json.dumps(
                system.search_result.log if system.search_result else [], default=vars
            ),
        )
        coordinates = {dim: idata["posterior"][dim].values for dim in ("chain", "draw")}
        idata[f"lensing/image{index}"] = xr.Dataset(attrs={"name": system.full_name})
        idata[f"lensing/image{index}/lens"] = lens.assign(curves).assign_coords(coordinates)
        for band_index, (name, band) in enumerate(zip(system.band_names, bands, strict=True)):
            band = band.assign(_describe_grid(grids[band_index])) if grids else band
            idata[f"lensing/image{index}/band{band_index}"] = band.assign_attrs(name=str(name))
    idata.attrs.update(
        format=FORMAT, problems=json.dumps(checks.find_problems(idata, vector, flat))
    )


def _describe_runs(prefix: str, runs: list[Run]) -> dict[str, Any]:
    columns = {
        "log_marginal_likelihood": [run.log_evidence for run in runs],
        "log_marginal_likelihood_variance": [run.variance for run in runs],
        "stages": [run.stage_count for run in runs],
        "rough": [run.is_unconverged for run in runs],
        "distinct_draws": [len(np.unique(run.points, axis=0)) for run in runs],
    }
    return {prefix + key: ("run", values) for key, values in columns.items() if runs}


def build_result(
    result: FitResult, chain_count: int, draw_count: int, rng: np.random.Generator, pool: ThreadPool
) -> xr.DataTree:
    vector, runs, model = result.vector, result.runs, result.vector.model

    def arrange_by_chain(arrays: list[Floats]) -> Floats:
        """Where there are more runs than chains, a chain takes its draws from several in turn."""
        stacked = np.reshape(arrays, (chain_count, -1, *arrays[0].shape)).swapaxes(1, 2)
        return stacked.reshape(chain_count, -1, *arrays[0].shape[1:])[:, :draw_count]

    points = arrange_by_chain([run.points for run in runs])
    coords, dims = coords_and_dims_for_inferencedata(model)
    labels: dict[str, Any] = {"coords": coords, "dims": dims, "inference_library": pm}
    named = {variable.name: variable for variable in [*model.free_RVs, *model.deterministics]}
    stats = dict_to_dataset({"lp": arrange_by_chain([run.logp for run in runs])})
    stats = stats.assign(
        _describe_runs("", runs) | _describe_runs("second_prior_", result.second_runs)
    )
    groups = {
        "posterior": dict_to_dataset(vector.evaluate_tensors(named, points), **labels),
        "sample_stats": stats.assign_attrs(second_prior=result.second_prior),
        "constant_data": dict_to_dataset(find_constants(model), sample_dims=[], **labels),
        "observed_data": dict_to_dataset(find_observations(model), sample_dims=[], **labels),
    }
    idata = xr.DataTree.from_dict(groups)
    if result.nested_samples:
        idata["nested"] = describe_nested_samples(result.nested_samples, vector)
        idata["sample_stats"]["information"] = idata["nested"]["information"]
    try:
        add_lensing(complete := idata.copy(), vector, points, rng, pool)
    except Exception as error:  # noqa: BLE001 - the posterior must outlive any fault in its maps
        problem = f"The maps and checks could not be made ({type(error).__name__}: {error})."
        warnings.warn(f"{problem} Only the posterior and ln Z are kept.", stacklevel=3)
        idata.attrs.update(format=FORMAT, problems=json.dumps([problem]))
        return idata
    return complete
