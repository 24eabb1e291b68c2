"""Chains over a blobby posterior: births, deaths and steps, and HMC on all blobs at once."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from scipy import linalg, optimize

from pymc_lensing.data.records import Record
from pymc_lensing.data.validation import Floats, Ints
from pymc_lensing.inference.blobs.window import WindowedPosterior
from pymc_lensing.inference.joint_density import BETA_NAME
from pymc_lensing.inference.metropolis.compiled_model import CompiledMetropolis
from pymc_lensing.sampling.hmc import integrate_trajectories

LEAPFROG_STEP_COUNTS = {True: 6, False: 16}  # by whether the blobs are matched to the anchors
_TARGET_ACCEPTANCE = 0.65
_MIN_VISITED_WINDOW, _MIN_VISITING_FRACTION = 1e-9, 0.45  # of the chains, for the anchors to match


@dataclass(frozen=True)
class ChainState(Record):
    """Chains under prior x likelihood^beta, with each blob past `anchor_counts` costing `extra_blob_penalty`."""

    states: Floats
    beta: float
    extra_blob_penalty: float
    anchor_counts: tuple[int, ...]
    matched: bool = True  # the anchors describe the blobs, so their covariance guides HMC
    step_size: float = 0.4
    log_weights: Floats | float = 0.0  # gathered as beta and the penalty change
    log_likelihoods: Floats | float = 0.0


class Chains:
    """`covariance` is that of the anchored target, which is tempered by `beta`."""

    def __init__(
        self,
        target: WindowedPosterior,
        metropolis: CompiledMetropolis,
        covariance: Floats,
        move_count: int,
        beta: float,
    ) -> None:
        self.target, self.metropolis, self.move_count, self.beta = (
            target,
            metropolis,
            move_count,
            beta,
        )
        self._bind_beta = lru_cache(1)(lambda beta: target.density.bind_inputs({BETA_NAME: beta}))
        hyper, self._shared = target.joint.non_blob_indices
        covariance, size = covariance[len(hyper) :, len(hyper) :], len(self._shared)
        self._precision = np.linalg.inv(covariance)
        self._shared_precision = np.linalg.inv(covariance[:size, :size])
        # A blob with no anchor follows the lens as the anchors do on average, and is as stiff.
        self._typical_precisions = []
        for layout, anchor_indices in zip(
            target.joint.blob_layouts, target.blob_indices, strict=True
        ):
            own, widths = anchor_indices - len(hyper), target.density.prior_width[layout.indices[0]]
            follows = covariance[own, :size].sum(axis=0) @ self._shared_precision / max(len(own), 1)
            stiffness = self._precision[own[:, :, None], own[:, None, :]]
            stiffness = stiffness.mean(axis=0) if len(own) else np.diag((0.05 * widths) ** -2)
            tie = np.hstack([-follows, np.eye(len(widths))])
            self._typical_precisions.append(tie.T @ stiffness @ tie)

    def _match_anchors(self, point: Floats) -> Ints | None:
        """The shared indices, then those of the blob that best matches each anchor."""
        indices = [self._shared]
        for layout, cells in zip(self.target.joint.blob_layouts, self.target.cells, strict=True):
            if point[layout.count_index] < len(cells.means):
                return None
            costs = cells.compute_costs(point[layout.indices[: int(point[layout.count_index])]])[1]
            costs = np.minimum(np.nan_to_num(costs, nan=1e30), 1e30)
            indices.append(layout.indices[optimize.linear_sum_assignment(costs.T)[1]].ravel())
        return np.concatenate(indices)

    def _build_covariance_factor(
        self, point: Floats, matches: Ints | None, widths: list[Floats], beta: float
    ) -> Floats:
        """A factor of the covariance for HMC, which holds the hyperparameters and the counts."""
        precision = np.zeros((len(point), len(point)))
        moved = self._shared if matches is None else matches
        precision[np.ix_(moved, moved)] = (
            self._shared_precision if matches is None else self._precision
        )
        prior = np.zeros(len(point))
        prior[self._shared] = (beta < self.beta) * self.target.density.prior_width[
            self._shared
        ] ** -2
        for layout, typical, width in zip(
            self.target.joint.blob_layouts, self._typical_precisions, widths, strict=True
        ):
            for indices in layout.indices[: int(point[layout.count_index])]:
                if indices[0] not in moved:
                    both = np.append(self._shared, indices)
                    precision[np.ix_(both, both)] += typical
                prior[indices] = width**-2  # where blobs are alike, the prior is stiff
        precision = beta / self.beta * precision + np.diag(prior)
        free = np.ix_(*[np.flatnonzero(precision.diagonal())] * 2)
        factor = np.zeros_like(precision)
        if free[0].size:
            factor[free] = linalg.lapack.dtrtri(linalg.lapack.dpotrf(precision[free])[0])[0]
        return factor

    def _run_hmc(self, state: ChainState, rng: np.random.Generator) -> tuple[Floats, float]:
        """The new states, and the share that moved."""
        points = state.states[:, :-1]
        matches = [self._match_anchors(point) if state.matched else None for point in points]
        widths = [
            self.metropolis.compute_prior_widths(i, points)
            for i in range(len(self._typical_precisions))
        ]
        with np.errstate(all="ignore"):
            factors = [
                self._build_covariance_factor(p, m, w, state.beta)
                for p, m, *w in zip(points, matches, *widths, strict=True)
            ]
        step_sizes = state.step_size * 10 ** -(0.8 * rng.random(len(points)) ** 2)
        gradient, leapfrog_step_count = (
            self._bind_beta(state.beta).compute_logp_and_gradient,
            LEAPFROG_STEP_COUNTS[state.matched],
        )
        ends, log_odds = integrate_trajectories(
            gradient, points, np.nan_to_num(factors), step_sizes, leapfrog_step_count, rng
        )
        accepted = np.log(rng.random(len(points))) < log_odds
        for i in np.flatnonzero(accepted):  # the way back must match the same blobs
            if (before := matches[i]) is not None:
                accepted[i] = np.array_equal(self._match_anchors(ends[i]), before)  # type: ignore[arg-type]
        states = state.states.copy()
        states[accepted, :-1] = ends[accepted]
        return states, float(accepted.mean())

    def run_cycles(
        self, state: ChainState, schedule: Floats, rng: np.random.Generator, tune: bool = False
    ) -> tuple[ChainState, Floats]:
        """A cycle of moves at each row's beta and penalty. Also returns each chain's history."""
        history, streams = [], rng.spawn(len(state.states))
        extra_counts = (
            self.metropolis.list_counts() - np.reshape(state.anchor_counts, (-1, 1))
        ).clip(0)
        for beta, extra_blob_penalty in schedule.tolist():
            extra = (
                (state.states[:, self.target.count_indices] - state.anchor_counts)
                .clip(0)
                .sum(axis=1)
            )
            log_weight_change = (beta - state.beta) * state.log_likelihoods - (
                extra_blob_penalty - state.extra_blob_penalty
            ) * extra
            state = replace(
                state,
                beta=beta,
                extra_blob_penalty=extra_blob_penalty,
                log_weights=state.log_weights + log_weight_change,
            )
            states, accepted = self._run_hmc(state, rng)
            states, log_likelihoods = self.metropolis.run_tempered(
                states, self.move_count, beta, -extra_blob_penalty * extra_counts, streams
            )
            step_size = min(
                state.step_size * np.exp(0.1 * tune * (accepted - _TARGET_ACCEPTANCE)), 1.5
            )
            state = replace(
                state, states=states, step_size=step_size, log_likelihoods=log_likelihoods
            )
            history.append(states[:, :-1])
        return state, np.swapaxes(history, 0, 1)

    def tune_chains(
        self, starts: Floats, extra_blob_penalty: float, cycle_count: int, rng: np.random.Generator
    ) -> ChainState:
        """Tune the step, and see whether most chains still return to the anchors."""
        states = np.column_stack([self.target.embed(starts), np.zeros(len(starts))])
        state = ChainState(states, self.beta, extra_blob_penalty, self.target.counts)
        state, history = self.run_cycles(
            state, np.tile([self.beta, extra_blob_penalty], (cycle_count, 1)), rng, True
        )
        visited = [
            self.target.compute_mean_window(chain[cycle_count // 2 :]) > _MIN_VISITED_WINDOW
            for chain in history
        ]
        return replace(state, matched=bool(np.mean(visited) > _MIN_VISITING_FRACTION))
