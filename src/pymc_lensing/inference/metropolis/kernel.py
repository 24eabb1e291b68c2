"""The compiled Metropolis loop that SMC's chains and nested sampling share.

A state is the model's vector, then a number from 0 to 1 that breaks ties in the likelihood.
"""

from collections import namedtuple
from typing import Any

import numpy as np

from pymc_lensing.data.validation import Floats
from pymc_lensing.inference.metropolis import moves
from pymc_lensing.inference.metropolis.moves import BlobSet, draw_index
from pymc_lensing.ops._numba.jit import jit_internal, kernel
from pymc_lensing.ops._numba.native_calls import call_graph

# Handles of graphs, each of the state and of what is in brackets. `rays` and `image` [rays] render
# the first slot of a blobby source, and `likelihood` [pixels] takes all its blobs' sum.
Graphs = namedtuple("Graphs", "prior likelihood rays image")
# blob_sets: a row for each BlobSet: its slot count, a slot's width, then its other fields.
# blob_indices: theirs. source_set: the row of the blobby source, or -1.
# lens_indices: those that change every blob's image.
# hyper_indices, shared_indices: those outside the blobs that the likelihood ignores, and the rest.
Layout = namedtuple(
    "Layout",
    "blob_sets blob_indices source_set lens_indices pixel_count hyper_indices shared_indices widths",
)
# By record: the state, its log prior, its log-likelihood with ties broken, and its level.
Trace = namedtuple("Trace", "states log_priors log_likelihoods levels")
# The target is prior x likelihood^beta x exp(bias[set, count]), mixed over levels. Level j holds
# what lies above thresholds[j], with log weights whose running total is `cumulative`.
# archive[j] holds earlier draws from it. `shared_move_fraction` is the share of moves that leave blobs alone.
LevelMixture = namedtuple(
    "LevelMixture", "beta bias thresholds cumulative archive shared_move_fraction"
)


@jit_internal
def _get_blob_set(layout: Layout, index: int) -> BlobSet:
    row = layout.blob_sets[index]
    return BlobSet(
        layout.blob_indices[index, : row[0], : row[1]], row[2], row[3] > 0, row[4], row[5]
    )


@jit_internal
def _are_equal(a: Floats, own_indices: Any, b: Floats, indices: Any) -> bool:
    for i in range(len(own_indices)):
        if a[own_indices[i]] != b[indices[i]]:
            return False
    return True


@jit_internal
def _compute_log_likelihood(
    graphs: Graphs, layout: Layout, trial: Floats, state: Floats, rays: Floats, images: list[Floats]
) -> tuple[float, Floats, list[Floats]]:
    """At `trial`, rendering only the blobs that `state` lacks. Also returns its rays and images."""
    if layout.source_set < 0:
        return call_graph(graphs.likelihood, trial, rays)[0], rays, images
    blobs, known_count = _get_blob_set(layout, layout.source_set), len(images)
    if not (len(rays) and _are_equal(trial, layout.lens_indices, state, layout.lens_indices)):
        rays, known_count = call_graph(graphs.rays, trial, rays), 0
    total, rendered = np.zeros(layout.pixel_count), images[:0]
    for indices in blobs.indices[: int(trial[blobs.count])]:
        for slot in range(known_count):
            if _are_equal(trial, indices, state, blobs.indices[slot]):
                image = images[slot]
                break
        else:
            moves.swap_entries(trial, indices, blobs.indices[0])
            image = call_graph(graphs.image, trial, rays)
            moves.swap_entries(trial, indices, blobs.indices[0])
        rendered.append(image)
        for i in range(len(total)):
            total[i] += image[i]
    return call_graph(graphs.likelihood, trial, total)[0], rays, rendered


@jit_internal
def _propose_move(
    layout: Layout, mixture: LevelMixture, level: int, trial: Floats, rng: Any
) -> float:
    if not len(layout.blob_sets) or rng.random() < mixture.shared_move_fraction:
        if not len(layout.shared_indices):
            return -np.inf
        if mixture.archive.shape[1] and rng.random() < 0.8:
            moves.propose_differential_evolution(
                trial, layout.shared_indices, mixture.archive[level], rng
            )
        else:
            moves.propose_random_walk(trial, layout.shared_indices, layout.widths, rng)
        return 0.0
    # A blob of light is far cheaper to move than one of mass, so it gets most of the moves.
    index = (
        layout.source_set
        if layout.source_set >= 0 and rng.random() < 0.6
        else draw_index(len(layout.blob_sets), rng)
    )
    blobs, kind = _get_blob_set(layout, index), rng.random()
    count = int(trial[blobs.count])
    if kind < 0.55:
        hastings, bias = moves.propose_reversible_jump(blobs, trial, rng), mixture.bias[index]
        return float(hastings + bias[int(trial[blobs.count])] - bias[count])
    if not count:
        return -np.inf
    if kind > 0.88 and len(layout.hyper_indices):
        return moves.propose_hyperparameter_rescaling(
            blobs, trial, layout.hyper_indices, layout.widths, rng
        )
    indices = blobs.indices[draw_index(count, rng)]
    for _ in range(1 + draw_index(2, rng)):
        moves.propose_random_walk(trial, indices, layout.widths, rng)
    return 0.0


@jit_internal
def _break_likelihood_tie(likelihood: float, tie: float) -> float:
    """The log-likelihood, made strictly ordered even on a plateau, or where it is not finite."""
    floored = max(-1e100, likelihood)
    return floored - 1e-9 * (abs(floored) + 1) * tie


@jit_internal
def _randomise_blob_slots(layout: Layout, state: Floats, rng: Any) -> None:
    """Shuffle the blobs, and draw the empty slots from their prior."""
    for index in range(len(layout.blob_sets)):
        blobs = _get_blob_set(layout, index)
        for slot in range(int(state[blobs.count]) - 1, 0, -1):
            moves.swap_entries(state, blobs.indices[slot], blobs.indices[draw_index(slot + 1, rng)])
        for slot in range(int(state[blobs.count]), len(blobs.indices)):
            moves.draw_blob_from_prior(blobs, state, slot, rng)


@kernel
def run_metropolis(
    graphs: Graphs,
    layout: Layout,
    mixture: LevelMixture,
    start: Floats,
    record_count: int,
    thin: int,
    rng: Any,
) -> Trace:
    """Record every `thin`-th state."""
    trace = Trace(
        np.empty((record_count, len(start))),
        np.empty(record_count),
        np.empty(record_count),
        np.empty(record_count, np.int64),
    )
    state, level = start.copy(), 0
    images = [state for _ in range(0)]
    likelihood, rays, images = _compute_log_likelihood(
        graphs, layout, state, state, np.empty(0), images
    )
    prior = call_graph(graphs.prior, state, state)[0]
    for step in range(record_count * thin):
        for _ in range(2 if len(layout.hyper_indices) else 0):
            trial = state.copy()
            moves.propose_random_walk(trial, layout.hyper_indices, layout.widths, rng)
            new_prior = call_graph(graphs.prior, trial, trial)[0]
            if np.log(rng.random()) < new_prior - prior:
                state, prior = trial, new_prior
        top = max(
            np.searchsorted(mixture.thresholds, _break_likelihood_tie(likelihood, state[-1])) - 1, 0
        )
        level = np.searchsorted(mixture.cumulative, mixture.cumulative[top] + np.log(rng.random()))
        trial = state.copy()
        trial[-1] = (trial[-1] + rng.random() ** 8 * (rng.random() - 0.5)) % 1
        log_odds = _propose_move(layout, mixture, level, trial, rng) - np.log(rng.random())
        new_prior = call_graph(graphs.prior, trial, trial)[0] if log_odds > -np.inf else -np.inf
        log_odds += new_prior - prior
        if log_odds > (-np.inf if mixture.beta else 0.0):
            new, new_rays, new_images = _compute_log_likelihood(
                graphs, layout, trial, state, rays, images
            )
            log_odds += mixture.beta * (new - likelihood) if mixture.beta else 0.0
            if log_odds > 0 and _break_likelihood_tie(new, trial[-1]) > mixture.thresholds[level]:
                state, prior, likelihood, rays, images = trial, new_prior, new, new_rays, new_images
        if (step + 1) % thin == 0:
            row = step // thin
            record = trace.states[row]
            for i in range(len(state)):
                record[i] = state[i]
            _randomise_blob_slots(layout, record, rng)
            trace.log_priors[row], trace.levels[row] = prior, level
            trace.log_likelihoods[row] = _break_likelihood_tie(likelihood, state[-1])
    return trace
