"""Diffusive nested sampling (Brewer, Partay and Csanyi 2010), from the prior and with no search.

Walkers build levels of likelihood, each with about 1 / e of the prior mass of the last. They then
explore the mixture of all levels, which revises those masses, until ln Z is well known.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import special

from pymc_lensing.data.records import Record
from pymc_lensing.data.validation import Floats, Ints
from pymc_lensing.inference.budget import NESTED_MICROSECONDS
from pymc_lensing.inference.joint_density import JointDensity
from pymc_lensing.inference.metropolis.compiled_model import CompiledMetropolis
from pymc_lensing.inference.metropolis.kernel import LevelMixture, Trace
from pymc_lensing.inference.nested.samples import (
    NestedSamples,
    compute_level_masses,
    compute_shell_masses,
)
from pymc_lensing.models.copying import get_lens_systems
from pymc_lensing.sampling.stages import Stages

_BACKTRACK_LEVELS = 4.0  # levels over which the weights fall by e, while building
_MAX_LEVEL_COUNT, _ARCHIVE_SIZE, _MAX_SAMPLE_COUNT = 2000, 64, 20_000


@dataclass(frozen=True)
class Levels(Record):
    thresholds: Floats
    archive: Floats
    visits: Floats
    exceeds: Floats
    states: Floats  # of the walkers
    finished: bool = False

    @property
    def log_masses(self) -> Floats:
        return compute_level_masses(self.visits, self.exceeds)

    @property
    def log_shares(self) -> Floats:
        """A lower bound on each shell's part of ln Z."""
        return compute_shell_masses(self.log_masses) + self.thresholds


@dataclass(frozen=True)
class Round(Record):
    levels: Levels
    visits: Floats
    exceeds: Floats
    arrivals: list[Ints]  # each walker's arrivals at the prior (0) and at the posterior (1)
    samples: Floats  # rows of walker, log prior, log-likelihood and point


def _count_visits(thresholds: Floats, trace: Trace) -> tuple[Floats, Floats]:
    """For each walker and level, its visits and those of them that lay above the next level.

    A state drawn from one level is also a draw from each higher one that it lies in.
    """
    level, shell = trace.levels, np.searchsorted(thresholds, trace.log_likelihoods) - 1

    def accumulate_counts(indices: Ints) -> Floats:
        return np.cumsum([np.bincount(row, minlength=len(thresholds) + 1) for row in indices], 1)

    entered = accumulate_counts(level)
    return (entered - accumulate_counts(shell + 1))[:, :-1], (entered - accumulate_counts(shell))[
        :, :-1
    ]


class _Sampler:
    def __init__(self, metropolis: CompiledMetropolis, walker_count: int) -> None:
        self.metropolis, self.walker_count, vector = (
            metropolis,
            walker_count,
            metropolis.joint.vector,
        )
        systems = get_lens_systems(vector.model)
        observed = sum(
            np.size(vector.model.rvs_to_values[rv].eval(mode="FAST_COMPILE"))
            for rv in vector.model.observed_RVs
        )
        self.cost = (
            sum(system.estimate_cost() for system in systems)
            if systems
            else 1 + 0.08 * vector.size + 0.01 * observed
        )
        self.thin = int(np.clip(vector.size, 4, 20))
        steps = np.clip(1e6 / self.cost, 4000, 1.5e4 * vector.size)  # for each level
        self.record_count = int(steps / walker_count / self.thin) + 1
        # A cheap model is searched far past its posterior, for a narrow peak behind a broad one.
        self.depth, self.target_error = (35, 0.08) if self.cost < 15 else (10, 0.2)

    def _run_walkers(
        self, levels: Levels, log_weights: Floats, record_count: int, rng: np.random.Generator
    ) -> tuple[Levels, Trace]:
        cumulative = np.logaddexp.accumulate(log_weights - levels.log_masses)
        mixture = LevelMixture(
            0.0,
            0 * self.metropolis.list_counts(),
            levels.thresholds,
            cumulative,
            levels.archive,
            0.25,
        )
        streams = rng.spawn(self.walker_count)
        trace = self.metropolis.run_chains(mixture, levels.states, record_count, self.thin, streams)
        visits, exceeds = (tally.sum(axis=0) for tally in _count_visits(levels.thresholds, trace))
        revised = replace(
            levels,
            visits=levels.visits + visits,
            exceeds=levels.exceeds + exceeds,
            states=trace.states[:, -1],
        )
        return revised, trace

    def start_walkers(self, rng: np.random.Generator) -> Levels:
        draws = self.metropolis.joint.vector.draw_prior(4 * _ARCHIVE_SIZE, int(rng.integers(2**31)))
        states = np.column_stack([draws, rng.random(len(draws))])
        archive, zeros = rng.choice(states, (1, _ARCHIVE_SIZE)), np.zeros(1)
        levels = Levels(
            np.full(1, -np.inf), archive, zeros, zeros, rng.choice(states, self.walker_count)
        )
        return self._run_walkers(levels, zeros, self.record_count, rng)[
            0
        ]  # this also draws the counts

    def build_levels(self, levels: Levels, rng: np.random.Generator) -> Levels:
        """Add five levels, or fewer if the likelihood is flat on top or the evidence is all in."""
        for _ in range(5):
            above = np.zeros((0, 1 + levels.states.shape[1]))
            for _ in range(50):
                weights = np.arange(len(levels.thresholds)) / _BACKTRACK_LEVELS
                levels, trace = self._run_walkers(levels, weights, self.record_count, rng)
                rows = np.dstack([trace.log_likelihoods, trace.states])[
                    trace.log_likelihoods > levels.thresholds[-1]
                ]
                if len(above := np.vstack([above, rows])) > max(100, 2 * self.record_count):
                    break
            threshold = np.quantile(above[:, 0], 1 - 1 / np.e) if len(above) else np.inf
            if not (higher := above[above[:, 0] > threshold]).size:
                return replace(levels, finished=True)
            levels = Levels(
                np.append(levels.thresholds, threshold),
                np.vstack([levels.archive, rng.choice(higher[:, 1:], (1, _ARCHIVE_SIZE))]),
                np.append(levels.visits[:-1], [0, 0]),
                np.append(levels.exceeds[:-1], [0, 0]),
                levels.states,
            )
            best, recent = higher[:, 0].max(), levels.thresholds[-4:]
            is_flat = len(levels.thresholds) > 6 and best - recent[0] < 0.1 + 0.01 * self.thin
            is_deep = (
                best + levels.log_masses[-1] < special.logsumexp(levels.log_shares) - self.depth
            )
            if is_flat or is_deep or len(levels.thresholds) >= _MAX_LEVEL_COUNT:
                return replace(levels, finished=True)
        return levels

    def explore_levels(self, levels: Levels, rng: np.random.Generator) -> Round:
        """Visit the levels evenly, except those past the posterior, which would only show a higher peak."""
        below = np.cumsum(special.softmax(levels.log_shares))
        weights = np.where(np.append(0, below[:-1]) < 0.999, 0.0, -2.0)
        levels, trace = self._run_walkers(levels, weights, 6 * self.record_count, rng)
        median_threshold = levels.thresholds[np.searchsorted(below, 0.5)]
        is_arrival = (trace.levels == 0) | (trace.log_likelihoods > median_threshold)
        arrivals = [
            np.minimum(row, 1)[flags] for row, flags in zip(trace.levels, is_arrival, strict=True)
        ]
        walker_indices = np.indices(trace.levels.shape)[0]
        rows = np.dstack(
            [walker_indices, trace.log_priors, trace.log_likelihoods, trace.states[..., :-1]]
        )
        rows = rows[:, :: 1 + walker_indices.size // 3000]
        return Round(levels, *_count_visits(levels.thresholds, trace), arrivals, rows)


def _gather_samples(rounds: list[Round]) -> NestedSamples:
    """The first round is left out, as the walkers start it crowded into the top levels."""
    rounds = rounds[1:] or rounds
    rows = np.concatenate([each.samples for each in rounds], axis=1)
    rows = rows[:, :: 1 + rows[..., 0].size // _MAX_SAMPLE_COUNT].reshape(-1, rows.shape[-1])
    arrivals = zip(*(each.arrivals for each in rounds), strict=True)
    return NestedSamples(
        rounds[-1].levels.thresholds,
        np.sum([each.visits for each in rounds], axis=0),
        np.sum([each.exceeds for each in rounds], axis=0),
        np.array([(np.diff(np.concatenate(own)) > 0).sum() for own in arrivals]),
        rows[:, 3:],
        rows[:, 1],
        rows[:, 2],
        rows[:, 0].astype(int),
    )


def run_nested_sampling(
    joint: JointDensity, stages: Stages, walker_count: int, budget_scale: float
) -> NestedSamples:
    stages.progress.show_stage("Compiling the Metropolis kernel")
    sampler = _Sampler(CompiledMetropolis(joint, stages.pool), walker_count)
    levels = stages.run_stage("Building levels", sampler.start_walkers)
    round_cost = 6 * sampler.record_count * sampler.thin * walker_count * sampler.cost
    max_round_count = max(budget_scale * NESTED_MICROSECONDS / round_cost, 20)
    rounds: list[Round] = []
    errors: list[float] = []
    while len(errors) < max_round_count or len(rounds) < 3:
        while not levels.finished:
            levels, rounds = (
                stages.run_stage("Building levels", partial(sampler.build_levels, levels)),
                [],
            )
        if levels.thresholds[-1] < -1e99:
            raise ValueError("the model's likelihood is not finite at any draw from its prior")
        rounds.append(
            stages.run_stage("Sampling the level mixture", partial(sampler.explore_levels, levels))
        )
        levels, samples = rounds[-1].levels, _gather_samples(rounds)
        errors.append(
            samples.estimate_log_evidence(samples.log_likelihood)[1].std(ddof=1) / walker_count**0.5
        )
        stages.progress.report_fraction(
            max(
                len(errors) / max_round_count,
                min(len(rounds) / 6, (sampler.target_error / errors[-1]) ** 2),
            )
        )
        beyond = samples.log_likelihood > levels.thresholds[-1] + 1
        if (
            samples.compute_weights(samples.log_likelihood)[beyond].sum() > 0.01
            and len(errors) < max_round_count
        ):
            levels = replace(levels, finished=False)  # a higher peak has turned up
        elif (
            len(rounds) >= 6
            and max(errors[-3:]) < sampler.target_error
            and samples.round_trips.min() >= 3
        ):
            break
    return samples
