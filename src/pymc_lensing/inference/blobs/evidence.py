"""The posterior and evidence of a model with an unknown number of blobs.

SMC gives the integral Z_w of the posterior times a window w around the anchors, a smooth problem
of fixed size. Chains then sample the whole posterior, and Z = Z_w / <w>.

Where many blended blobs fit about equally well, the chains never come back to one window. The
likelihood is then tempered and extra blobs are penalised, which leaves a simple posterior. The
chains measure its evidence, and are annealed from it to the real one (Neal 2001).
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import special

from pymc_lensing.data.validation import Floats
from pymc_lensing.inference.blobs.chains import LEAPFROG_STEP_COUNTS, Chains, ChainState
from pymc_lensing.inference.blobs.greedy_fit import GreedyBlobFit
from pymc_lensing.inference.blobs.window import BlobMode, WindowedPosterior
from pymc_lensing.inference.budget import BLOB_CHAIN_MICROSECONDS
from pymc_lensing.inference.fixed_size import FixedSizeSampler
from pymc_lensing.inference.joint_density import BETA_NAME, JointDensity
from pymc_lensing.inference.metropolis.compiled_model import CompiledMetropolis
from pymc_lensing.sampling.density import Density
from pymc_lensing.sampling.importance_weights import resample_systematically
from pymc_lensing.sampling.optimisation import Mode
from pymc_lensing.sampling.smc.moves import SamplingBudget
from pymc_lensing.sampling.smc.reference import Reference, match_reference
from pymc_lensing.sampling.smc.tempering import Run, run_independent_smcs

_BLOCK_CYCLE_COUNT = 50  # between checks
_TEMPERED_GAIN_NATS = 400.0  # what the blobs are then worth. Hotter chains wander too far
_EXTRA_BLOB_PENALTY_NATS = 3.0
_MAX_WINDOW_ERROR, _MAX_LOG_WEIGHT_SCATTER = 0.7, 2.0  # beyond which the runs count as unconverged


class BlobSampler:
    def __init__(self, joint: JointDensity, density: Density, settings: FixedSizeSampler) -> None:
        self.joint, self.density, self.stages = joint, density, settings.stages
        self.run_count, self.draw_count = settings.run_count, settings.draw_count
        self.budget = settings.budget_scale * BLOB_CHAIN_MICROSECONDS
        self.cost = sum(system.estimate_cost() for system in joint.systems)
        self.move_count = 50 if joint.blob_source_system else 12
        self.stages.progress.show_stage("Compiling the Metropolis kernel")
        self.metropolis = CompiledMetropolis(joint, self.stages.pool)

    def _estimate_cycle_cost(self, is_matched: bool) -> float:
        move_cost = self.move_count * (0.4 if self.joint.blob_source_system else 0.8)
        return (
            self.run_count
            * (self.cost + 50)
            * (2.5 * (LEAPFROG_STEP_COUNTS[is_matched] + 1) + move_cost)
        )

    def _start_chains(
        self, start: Mode, beta: float, penalty: float
    ) -> tuple[BlobMode, Chains, ChainState, Reference]:
        """Find the anchors, fit the window and the reference to a pilot run, and start chains from it."""
        fit = GreedyBlobFit(self.joint, self.density.bind_inputs({BETA_NAME: np.array(beta)}))
        anchors = self.stages.run_stage("Initialising blobs", lambda _: fit.find_anchors(start))
        target = fit.build_target(anchors.mode.point)
        mode = target.restrict(anchors.mode)
        target.narrow_window(mode.point, mode.covariance, 0.0)
        reference, budget = (
            Reference.from_modes([mode]),
            SamplingBudget(int(np.clip(1.5e4 / self.cost, 16, 40)), 300),
        )
        pilot = run_independent_smcs(
            self.stages, "Running pilot SMC", target, reference, budget, self.run_count
        )
        draws = np.vstack([run.points for run in pilot])
        weight = len(draws) / (len(draws) + 2 * len(mode.point))
        covariance = weight * np.atleast_2d(np.cov(draws.T)) + (1.1 - weight) * mode.covariance
        # This much damping about doubles the variance of the window's mean, in any dimension.
        target.narrow_window(draws.mean(axis=0), covariance, 1.3 / len(covariance) ** 0.5)
        chains = Chains(target, self.metropolis, covariance, self.move_count, beta)
        cycle_count = int(np.clip(self.budget / 20 / self._estimate_cycle_cost(True), 40, 100))
        tune = partial(
            chains.tune_chains, np.array([run.points[0] for run in pilot]), penalty, cycle_count
        )
        state = self.stages.run_stage("Tuning chains", tune)
        if len(draws) < 4 * len(covariance):  # too few to shape a reference by themselves
            return (
                anchors,
                chains,
                state,
                Reference.from_modes([Mode(draws.mean(axis=0), covariance, 0.0)]),
            )
        return anchors, chains, state, match_reference(reference, draws)

    def choose_beta(self, anchors: BlobMode) -> float:
        """Return the inverse temperature at which the posterior is simple."""
        gain = GreedyBlobFit(self.joint, self.density).compute_logp_gain(anchors)
        return _TEMPERED_GAIN_NATS / max(gain, _TEMPERED_GAIN_NATS)

    def sample(self, start: Mode) -> list[Run]:
        anchors, chains, state, reference = self._start_chains(start, 1.0, 0.0)
        untempered_chains, is_tempered = chains, not state.matched
        if is_tempered:
            beta = self.stages.run_stage("Initialising blobs", lambda _: self.choose_beta(anchors))
            _, chains, state, reference = self._start_chains(start, beta, _EXTRA_BLOB_PENALTY_NATS)
        budget = SamplingBudget(int(np.clip(1.2e4 / self.cost, 16, 200)), 1200, hmc_only=True)
        runs = run_independent_smcs(
            self.stages, "Estimating the evidence", chains.target, reference, budget, self.run_count
        )
        state, history, shifts, error = self._run_chains(
            chains, state, 0.15 if is_tempered else 1.0
        )
        if is_tempered:
            state, history = self._anneal_chains(untempered_chains, state)
        draws = history[:, np.arange(self.draw_count) * history.shape[1] // self.draw_count]
        is_unconverged = (
            error > _MAX_WINDOW_ERROR or float(np.std(state.log_weights)) > _MAX_LOG_WEIGHT_SCATTER
        )
        return [
            replace(
                run.shift_evidence(shift, len(runs) * min(error, 3.0) ** 2),
                points=points,
                logp=self.density.compute_logp(points),
                is_unconverged=run.is_unconverged or is_unconverged,
            )
            for run, points, shift in zip(runs, draws, shifts + state.log_weights, strict=True)
        ]

    def _run_chains(
        self, chains: Chains, state: ChainState, budget_share: float
    ) -> tuple[ChainState, Floats, Floats, float]:
        """Run the chains until <w> is well known, or this share of the budget is spent."""
        cycle_cost, blocks = self._estimate_cycle_cost(True), []
        max_count = max(budget_share * min(self.budget / cycle_cost, 5000), self.draw_count)
        min_count = max(min(max_count / 4, 400), self.draw_count)
        schedule = np.tile([state.beta, state.extra_blob_penalty], (_BLOCK_CYCLE_COUNT, 1))
        while True:
            state, block = self.stages.run_stage(
                "Running reversible-jump MCMC", partial(chains.run_cycles, state, schedule)
            )
            blocks.append(block)
            history = np.concatenate(blocks, axis=1)
            (shifts, error), count = (
                estimate_window_correction(chains.target, history),
                history.shape[1],
            )
            # The more a fit has cost, the less precision is asked of it.
            target_error = (
                0.07
                if self.cost < 40
                else float(np.clip(1.25 * count * cycle_cost / self.budget, 0.2, 0.4))
            )
            self.stages.progress.report_fraction(
                max(count / max_count, min(count / min_count, (target_error / error) ** 2))
            )
            if count >= max_count or (count >= min_count and error < target_error):
                return state, history, shifts, error

    def _anneal_chains(self, chains: Chains, state: ChainState) -> tuple[ChainState, Floats]:
        """Remove the penalty, raise beta to 1, and then draw from the posterior."""
        rising_count = int(
            np.clip(self.budget / self._estimate_cycle_cost(False), 600, 2400) / _BLOCK_CYCLE_COUNT
        )
        draw_count = max(self.draw_count, rising_count * _BLOCK_CYCLE_COUNT // 5)
        block_count, histories = rising_count + math.ceil(draw_count / _BLOCK_CYCLE_COUNT), []
        progress = np.arange(1, block_count * _BLOCK_CYCLE_COUNT + 1) / (
            rising_count * _BLOCK_CYCLE_COUNT
        )
        betas = state.beta ** np.interp(progress, [0.2, 1], [1, 0])
        penalties = state.extra_blob_penalty * np.interp(progress, [0, 0.3], [1, 0]) ** 2
        state = replace(state, matched=False)
        for index, schedule in enumerate(
            np.column_stack([betas, penalties]).reshape(block_count, -1, 2)
        ):
            if index == rising_count:  # a chain of low weight is replaced by a better one
                resample = partial(
                    resample_systematically, special.softmax(state.log_weights), self.run_count
                )
                state = replace(
                    state, states=state.states[self.stages.run_stage("Annealing", resample)]
                )
            run_cycles = partial(chains.run_cycles, state, schedule, tune=index < rising_count)
            state, history = self.stages.run_stage("Annealing", run_cycles)
            if index >= rising_count:
                histories.append(history)
            self.stages.progress.report_fraction(index / block_count)
        return state, np.concatenate(histories, axis=1)


def estimate_window_correction(target: WindowedPosterior, states: Floats) -> tuple[Floats, float]:
    """Each chain's estimate of ln(Z / Z_w), and the error of their mean."""
    windows = np.array([target.compute_mean_window(chain) for chain in states])
    # Less than one good visit shows only that <w> is small, so ln Z then errs on the low side.
    mean = max(windows.mean(), 1e-4 / states[..., 0].size)
    parts = -windows / mean
    error = parts.std(ddof=1) / len(parts) ** 0.5 if mean == windows.mean() else np.inf
    return target.log_labellings - np.log(mean * np.exp(parts).mean()) + parts, float(error)
