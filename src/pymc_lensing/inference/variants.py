"""A fit is a list of variants: the same compiled graph on other arrays."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from pymc_lensing.data.validation import Floats
from pymc_lensing.inference.fixed_size import FixedSizeSampler
from pymc_lensing.models.lens_system import LensSystem
from pymc_lensing.sampling.density import Density
from pymc_lensing.sampling.optimisation import Mode
from pymc_lensing.sampling.smc.tempering import Run
from pymc_lensing.tensors import InputArrays

_MAX_WING_SCATTER_NATS = 0.5  # beyond it, draws under the PSF's core are not the posterior's
_OTHER_WEIGHTING = {"brightness": "uniform", "uniform": "brightness"}


class FitVariant(NamedTuple):
    prior_name: str  # of the source prior; empty for the one that the user declared
    inputs: InputArrays
    psf_core_inputs: InputArrays  # a quicker likelihood, which is close near the mode


def build_variants(systems: Sequence[LensSystem]) -> list[FitVariant]:
    """Return the declared model, and then that with the other weighting of each pixelised source."""
    pixelised = [(system, system.pixel_source.options) for system in systems if system.pixel_source]

    def build_inputs(is_declared: bool, uses_psf_core: bool) -> InputArrays:
        inputs: InputArrays = {}
        for system, options in pixelised:
            weighting = options.weighting if is_declared else _OTHER_WEIGHTING[options.weighting]
            inputs = {**inputs, **system.build_inputs(weighting, uses_psf_core)}
        return inputs

    names = ["", *(_OTHER_WEIGHTING[options.weighting] for _, options in pixelised[:1])]
    return [
        FitVariant(name, build_inputs(not name, False), build_inputs(not name, True))
        for name in names
    ]


def sample_variant(
    density: Density,
    systems: Sequence[LensSystem],
    variant: FitVariant,
    starts: list[Mode],
    sampler: FixedSizeSampler,
) -> tuple[list[Mode], list[Run]]:
    """Sample under the PSF's core, then reweight ln Z to the full PSF. Return the modes and the runs."""
    sampler = replace(sampler, stages=sampler.stages.select_variant(variant.prior_name))
    is_declared = not variant.prior_name
    label = "Sampling" if is_declared else "Sampling under the second source prior"
    core_cost = sum(system.estimate_cost(uses_psf_core=True) for system in systems)
    core_density, density = (
        density.bind_inputs(variant.psf_core_inputs),
        density.bind_inputs(variant.inputs),
    )
    modes, runs = sampler.sample_lens_model(label, core_density, core_cost, starts, is_declared)
    if not any(grid.psf_wing_light.any() for system in systems for grid in system.get_grids()):
        return modes, runs

    count = max(sampler.draw_count // 32, 2)

    def compute_log_weights(_: np.random.Generator) -> Floats:
        return np.array(
            [density.compute_logp(run.points[:count]) - run.logp[:count] for run in runs]
        )

    log_weights = sampler.stages.run_stage("Reweighting to the full PSF", compute_log_weights)
    if log_weights.std() > _MAX_WING_SCATTER_NATS:
        cost = sum(system.estimate_cost() for system in systems)
        return sampler.sample_lens_model(label, density, cost, modes, is_thorough=False)
    shifts = special.logsumexp(log_weights, axis=1) - np.log(count)
    return modes, [
        replace(run, logp=run.logp + shift).shift_evidence(shift, log_weights.var() / count)
        for run, shift in zip(runs, shifts, strict=True)
    ]
