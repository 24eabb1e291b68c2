"""The verbs that make a result: `sample`, `reweight` and `reconstruct`."""

import json
import math
import os
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.model.transform_values import unconstrain_values

from pymc_lensing.data.validation import validate_choice, validate_integer, validate_positive_number
from pymc_lensing.inference.fit import FitResult, adapt, compute_fit_digest, fit_model
from pymc_lensing.inference.fixed_size import FixedSizeSampler
from pymc_lensing.inference.joint_density import JointDensity, create_parameter_vector
from pymc_lensing.models.copying import get_lens_systems
from pymc_lensing.results.blob_draws import draw_counts
from pymc_lensing.results.nested import load_samples_for_vector
from pymc_lensing.results.record import add_lensing, build_result
from pymc_lensing.sampling.density import Density
from pymc_lensing.sampling.importance_weights import compute_effective_size
from pymc_lensing.sampling.progress import ProgressDisplay, create_progress_bars
from pymc_lensing.sampling.stages import Stages
from pymc_lensing.sampling.thread_pool import create_thread_pool
from pymc_lensing.tensors import INTERPRETED

_MIN_RUN_COUNT, _MIN_PARTICLE_COUNT, _MIN_EFFECTIVE_SIZE = 8, 100, 50
_LENS_DRAW_COUNT, _GENERIC_DRAW_COUNT = 200, 1000
_LIBRARIES = ("pymc-lensing", "pymc", "pytensor", "numba", "numpy", "scipy", "arviz", "astropy")


def _add_provenance(idata: xr.DataTree, seed: int, settings: dict[str, Any]) -> xr.DataTree:
    versions = {name: version(name) for name in _LIBRARIES}
    idata.attrs.update(
        pymc_lensing_version=versions["pymc-lensing"],
        versions=json.dumps(versions),
        settings=json.dumps({**settings, "random_seed": seed}),
    )
    return idata


def _convert_seed(random_seed: Any) -> int:
    if isinstance(random_seed, int | np.integer):
        return validate_integer("random_seed", random_seed, 0)
    return int(np.random.default_rng(random_seed).integers(2**48))


def sample(
    model: pm.Model | None = None,
    method: str = "smc",
    draws: int | None = None,
    chains: int = 8,
    cores: int | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
    second_prior: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    *,
    budget_scale: float = 1.0,
) -> xr.DataTree:
    """Sample a model's posterior and measure its evidence Z = p(data), with no starting guess.

    Parameters
    ----------
    model : pymc.Model, optional
        By default the current one.
    method : {"smc", "dns"}
        "dns" is diffusive nested sampling, a slower and independent check.
    draws : int, optional
        For each chain; by default 200 for a lens model and 1000 for any other.
    chains : int
        Each is an independent run. Fewer than 8 are each made of several runs.
    cores : int, optional
        Threads; by default all. The numbers do not depend on it.
    random_seed : int or numpy.random.Generator, optional
    progressbar : bool
    second_prior : bool
        Also find ln Z under the other prior on a pixelised source, for `compare`.
    checkpoint : path, optional
        A directory in which a fit keeps its stages, to resume from them if it is stopped. They
        stay there, so delete it once the result is saved.
    budget_scale : float
        Multiplies the limit on the sampler's work. It does not change the search.

    Returns
    -------
    xarray.DataTree
        ArviZ's groups, and the maps and quantities of each lens.
    """
    model = pm.modelcontext(model)
    validate_choice("method", method, "smc", "dns")
    default_draws = _LENS_DRAW_COUNT if get_lens_systems(model) else _GENERIC_DRAW_COUNT
    draws = validate_integer("draws", default_draws if draws is None else draws, 1)
    chains, seed = validate_integer("chains", chains, 1), _convert_seed(random_seed)
    budget_scale = validate_positive_number("budget_scale", budget_scale)
    settings = {
        "method": method, "draws": draws, "chains": chains, "second_prior": second_prior,
        "budget_scale": budget_scale,
    }  # fmt: skip
    directory = None
    if checkpoint is not None:
        digest = compute_fit_digest(model, [settings, None if random_seed is None else seed])
        directory = Path(os.path.expanduser(checkpoint)) / digest
    runs_per_chain = math.ceil(_MIN_RUN_COUNT / chains)
    particle_count = max(math.ceil(draws / runs_per_chain), _MIN_PARTICLE_COUNT)
    with create_thread_pool(cores) as pool, create_progress_bars(progressbar) as bars:
        stages = Stages(seed, pool, ProgressDisplay(bars), directory)
        sampler = FixedSizeSampler(stages, chains * runs_per_chain, particle_count, budget_scale)
        result = fit_model(model, method, sampler, second_prior)
        stages.progress.show_stage("Building the result")
        idata = build_result(result, chains, draws, np.random.default_rng(stages.seed), pool)
        stages.progress.report_fraction(1.0)
    return _add_provenance(idata, stages.seed, settings)


def reweight(
    idata: xr.DataTree,
    model: pm.Model | None = None,
    temperature: float = 1.0,
    random_seed: Any = None,
) -> xr.DataTree:
    """Return a nested run's result under another likelihood, with no new sampling.

    Parameters
    ----------
    idata : xarray.DataTree
        From `sample(method="dns")`.
    model : pymc.Model, optional
        The run's own, or one with the same priors and another noise model.
    temperature : float
        The likelihood is raised to the power 1 / temperature.
    random_seed : int, optional

    Returns
    -------
    xarray.DataTree
        A new result, with the run's numbers of chains and draws and its own evidence. A ValueError
        is raised if the effective sample size is below 50.
    """
    model, seed = pm.modelcontext(model), _convert_seed(random_seed)
    temperature, rng = (
        validate_positive_number("temperature", temperature),
        np.random.default_rng(seed),
    )
    joint, sizes = JointDensity(model), idata["posterior"].sizes
    samples = load_samples_for_vector(idata, joint.vector, rng)
    if any(system.pixel_source for system in get_lens_systems(model)):
        adapt(model)
    with create_thread_pool(None) as pool:
        density = Density(joint.vector, joint.build_log_likelihood(), pool)
        log_likelihood = density.compute_logp(samples.points) / temperature
        effective_size = compute_effective_size(samples.compute_log_masses() + log_likelihood)
        if not effective_size >= _MIN_EFFECTIVE_SIZE:
            raise ValueError(
                f"the effective sample size at temperature={temperature:g} is {effective_size:.1f}, "
                f"below the minimum of {_MIN_EFFECTIVE_SIZE}: run pl.sample on this model"
            )
        draw_count = math.ceil(sizes["draw"] * sizes["chain"] / len(samples.visits))
        second_prior = "skipped" if idata["sample_stats"].attrs["second_prior"] else ""
        result = FitResult(
            joint.vector, samples.draw_runs(log_likelihood, draw_count, rng), None, second_prior
        )
        reweighted = build_result(result, sizes["chain"], sizes["draw"], rng, pool)
    reweighted["sample_stats"]["effective_sample_size"] = effective_size
    return _add_provenance(
        reweighted, seed, {"method": "reweighted dns", "temperature": temperature}
    )


def reconstruct(
    idata: xr.DataTree, model: pm.Model | None = None, random_seed: Any = None
) -> xr.DataTree:
    """Return a copy of another sampler's result, such as NUTS's, with what the plots need.

    Parameters
    ----------
    idata : xarray.DataTree
        Its `constant_data` gives a pixelised source's mesh. If that lacks one, the model is adapted.
    model : pymc.Model, optional
        The one that was sampled, or the same declared again.
    random_seed : int, optional

    Returns
    -------
    xarray.DataTree
        A copy of `idata`, with the maps and quantities of each lens.
    """
    model, rng = pm.modelcontext(model), np.random.default_rng(random_seed)
    vector = create_parameter_vector(model)
    stored = (
        idata.children["constant_data"].to_dataset() if "constant_data" in idata.children else {}
    )
    sources = [system.pixel_source for system in get_lens_systems(model) if system.pixel_source]
    has_grids = all(
        variable.name in stored for source in sources for variable in source.grid_variables
    )
    if not has_grids:
        adapt(model)
    posterior = idata.children["posterior"].to_dataset()
    values = unconstrain_values(posterior, model=model, compile_kwargs={"mode": INTERPRETED})
    points = np.zeros((posterior.sizes["chain"] * posterior.sizes["draw"], vector.size))
    for value, span in zip(vector.values, vector.slices, strict=False):
        points[:, span] = values[value.name].values.reshape(len(points), -1)
    by_chain = draw_counts(vector, points, rng).reshape(posterior.sizes["chain"], -1, vector.size)
    idata = idata.copy()
    with create_thread_pool(None) as pool:
        add_lensing(idata, vector, by_chain, rng, pool, stored if has_grids else None)
    return idata
