"""From a model to independent runs: search, then sample by the method that suits it."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, graph_inputs

from pymc_lensing.data.digest import compute_digest
from pymc_lensing.inference.blobs.evidence import BlobSampler
from pymc_lensing.inference.budget import SECOND_PRIOR_DRAW_COUNT
from pymc_lensing.inference.fixed_size import FixedSizeSampler
from pymc_lensing.inference.joint_density import JointDensity
from pymc_lensing.inference.nested.sampler import run_nested_sampling
from pymc_lensing.inference.nested.samples import NestedSamples
from pymc_lensing.inference.search.lens import SearchResult, search_lens
from pymc_lensing.inference.search.light import build_initial_modes
from pymc_lensing.inference.variants import build_variants, sample_variant
from pymc_lensing.models.copying import get_lens_systems
from pymc_lensing.models.lens_system import LensSystem
from pymc_lensing.sampling.density import Density
from pymc_lensing.sampling.optimisation import create_initial_modes
from pymc_lensing.sampling.parameter_vector import ParameterVector
from pymc_lensing.sampling.smc.tempering import Run
from pymc_lensing.sampling.thread_pool import ThreadPool, create_thread_pool

_SEARCH_LABEL = "Searching for lens modes"


@dataclass(frozen=True)
class FitResult:
    vector: ParameterVector
    runs: list[Run]
    nested_samples: NestedSamples | None = None
    second_prior: str = ""  # its name; or "skipped"; or empty if there is none
    second_runs: list[Run] = field(default_factory=list)


def compute_fit_digest(model: pm.Model, settings: Any) -> str:
    """Return a digest of the priors, the data and the settings, which `adapt` does not change."""
    logp, systems = model.logp(), get_lens_systems(model)
    sources = [system.pixel_source for system in systems if system.pixel_source]
    adapted = {variable for source in sources for variable in source.grid_variables}
    arrays = []
    for leaf in graph_inputs([logp]):
        if isinstance(leaf, SharedVariable | Constant) and leaf not in adapted:
            value = np.asarray(leaf.data if isinstance(leaf, Constant) else leaf.get_value())
            arrays += [] if value.dtype == object else [value]
    positions = [band.data.positions for system in systems for band in system.bands]
    options = [source.options for source in sources]
    return compute_digest(settings, positions, options, pytensor.dprint(logp, file="str"), arrays)[
        :20
    ]


def _find_search_result(
    model: pm.Model, system: LensSystem, pool: ThreadPool, *_: object
) -> SearchResult:
    result: SearchResult = system.search_result or search_lens(model, system, pool)
    return result


def _store_search_result(system: LensSystem, result: SearchResult) -> None:
    """Write the grids to the user's model, so that PyMC's own samplers see them. It acts once."""
    if system.search_result is None:
        system.search_result = result
        inputs = system.build_inputs()
        for variable in system.pixel_source.grid_variables if system.pixel_source else ():
            variable.set_value(inputs[variable.name])


def adapt(model: pm.Model | None = None, cores: int | None = None) -> None:
    """Find each lens and fix its source's mesh. It acts once, and the same for any seed.

    Parameters
    ----------
    model : pymc.Model, optional
        By default the current one.
    cores : int, optional
        Threads; by default all.
    """
    model = pm.modelcontext(model)
    with create_thread_pool(cores) as pool:
        for system in get_lens_systems(model):
            _store_search_result(system, _find_search_result(model, system, pool))


def fit_model(
    model: pm.Model, method: str, sampler: FixedSizeSampler, uses_second_prior: bool
) -> FitResult:
    joint, systems, stages = JointDensity(model), get_lens_systems(model), sampler.stages
    if not joint.vector.variables:
        raise ValueError("the model has no free variable")
    for system in systems:
        if method == "smc" or system.pixel_source:  # nested sampling takes only the mesh
            search = partial(_find_search_result, model, system, stages.pool)
            _store_search_result(system, stages.run_stage(_SEARCH_LABEL, search))
    density, nested_samples, modes = (
        Density(joint.vector, joint.build_logp(), stages.pool),
        None,
        [],
    )
    declared, *others = build_variants(systems)
    if method == "dns":
        nested_samples = run_nested_sampling(joint, stages, sampler.run_count, sampler.budget_scale)
        draw_runs = partial(
            nested_samples.draw_runs, nested_samples.log_likelihood, sampler.draw_count
        )
        runs = stages.run_stage("Sampling the level mixture", draw_runs)
        modes = create_initial_modes(runs[0].points[:1], 0.01 * density.prior_width)
    elif not systems:
        runs = sampler.sample_generic_model(density)
    else:
        starts = stages.run_stage(_SEARCH_LABEL, lambda _: build_initial_modes(joint, density))
        if joint.blob_layouts:
            runs = BlobSampler(joint, density, sampler).sample(starts[0])
        else:
            modes, runs = sample_variant(density, systems, declared, starts, sampler)

    result = FitResult(joint.vector, runs, nested_samples, "skipped" if others else "")
    if others and uses_second_prior and not joint.blob_layouts:
        second_sampler = replace(sampler, draw_count=SECOND_PRIOR_DRAW_COUNT)
        second_runs = sample_variant(density, systems, others[0], modes, second_sampler)[1]
        result = replace(result, second_prior=others[0].prior_name, second_runs=second_runs)
    return _normalise_prior(result)


def _normalise_prior(result: FitResult) -> FitResult:
    """SMC integrates PyMC's density as it stands. Nested sampling starts from normalised draws."""
    log_support, variance = result.vector.estimate_log_support()

    def shift_runs(runs: list[Run]) -> list[Run]:
        return [run.shift_evidence(-log_support, len(runs) * variance) for run in runs]

    runs = result.runs if result.nested_samples else shift_runs(result.runs)
    return replace(result, runs=runs, second_runs=shift_runs(result.second_runs))
