"""Metropolis proposals: steps, and the births, deaths, splits and merges of blobs.

They change the unconstrained vector in place, and return the log Hastings factor. They know no
prior of their own, so users' priors all work.
"""

import math
from collections import namedtuple
from typing import Any

import numpy as np

from pymc_lensing.data.validation import Floats, Ints
from pymc_lensing.ops._numba.jit import jit_internal
from pymc_lensing.ops._numba.native_calls import call_graph

# One BlobPrior. indices: a row for each slot, with its log strength first if `is_splittable`.
# count: its index. prior: a graph for each slot's log prior. quantiles: one for their quantiles.
BlobSet = namedtuple("BlobSet", "indices count is_splittable prior quantiles")


@jit_internal
def draw_index(count: int, rng: Any) -> int:
    return int(count * rng.random())


@jit_internal
def propose_random_walk(point: Floats, indices: Ints, widths: Floats, rng: Any) -> None:
    """A step of any size from the prior's width down, as the posterior's is not known."""
    index = indices[draw_index(len(indices), rng)]
    point[index] += widths[index] * 10 ** (0.5 - 3.5 * rng.random() ** 1.5) * rng.standard_normal()


@jit_internal
def propose_differential_evolution(point: Floats, indices: Ints, archive: Floats, rng: Any) -> None:
    """Add the difference of two earlier draws (ter Braak 2006), on one coordinate or on all."""
    a, b, kind = (
        archive[draw_index(len(archive), rng)],
        archive[draw_index(len(archive), rng)],
        rng.random(),
    )
    if kind < 0.3:
        index = indices[draw_index(len(indices), rng)]
        point[index] += (a[index] - b[index]) * 10 ** (0.5 - rng.random())
        return
    factor = 1.0 if kind < 0.35 else 10 ** (0.4 - 0.9 * rng.random()) / math.sqrt(len(indices))
    for index in indices:
        point[index] += factor * (a[index] - b[index])


@jit_internal
def draw_blob_from_prior(blobs: BlobSet, point: Floats, slot: int, rng: Any) -> None:
    new_blob = call_graph(blobs.quantiles, point, rng.random(blobs.indices.shape[1]))
    for i, index in enumerate(blobs.indices[slot]):
        point[index] = new_blob[i]


@jit_internal
def swap_entries(point: Floats, one: Ints, other: Ints) -> None:
    for i in range(len(one)):
        point[one[i]], point[other[i]] = point[other[i]], point[one[i]]


@jit_internal
def _split_blob(point: Floats, parent: Ints, new_blob: Ints, shrink: float) -> None:
    """Share the parent's strength with a fresh blob drawn towards it, keeping their weighted mean."""
    share = 1 / (1 + math.exp(point[parent[0]] - point[new_blob[0]]))
    point[new_blob[0]] = point[parent[0]] + np.log(share)
    point[parent[0]] += np.log1p(-share)
    for i in range(1, len(parent)):
        offset = shrink * (point[new_blob[i]] - point[parent[i]])
        point[new_blob[i]] = point[parent[i]] + (1 - share) * offset
        point[parent[i]] -= share * offset


@jit_internal
def _merge_blobs(point: Floats, parent: Ints, new_blob: Ints, shrink: float) -> None:
    """The inverse of `_split_blob`."""
    odds = point[new_blob[0]] - point[parent[0]]
    point[parent[0]] = np.logaddexp(point[parent[0]], point[new_blob[0]])
    point[new_blob[0]] = point[parent[0]] + odds
    for i in range(1, len(parent)):
        offset = point[new_blob[i]] - point[parent[i]]
        point[parent[i]] += offset / (1 + math.exp(-odds))
        point[new_blob[i]] = point[parent[i]] + offset / shrink


@jit_internal
def propose_reversible_jump(blobs: BlobSet, point: Floats, rng: Any) -> float:
    """A birth, death, split or merge."""
    slots, count = blobs.indices, int(point[blobs.count])
    is_split, shrink = blobs.is_splittable and rng.random() < 0.5, 10 ** (-1.2 * rng.random())
    jacobian = (slots.shape[1] - 1) * math.log(shrink) if is_split else 0.0
    if rng.random() < 0.5:
        if count == len(slots) or (is_split and count == 0):
            return -np.inf
        point[blobs.count] += 1
        draw_blob_from_prior(blobs, point, count, rng)
        log_proposal = call_graph(blobs.prior, point, point)[count]
        if is_split:
            _split_blob(point, slots[draw_index(count, rng)], slots[count], shrink)
        return float(jacobian - log_proposal)
    if count < 1 + is_split:
        return -np.inf
    point[blobs.count] = last = count - 1
    swap_entries(point, slots[draw_index(count, rng)], slots[last])
    if is_split:
        _merge_blobs(point, slots[draw_index(last, rng)], slots[last], shrink)
    return float(call_graph(blobs.prior, point, point)[last] - jacobian)


@jit_internal
def propose_hyperparameter_rescaling(
    blobs: BlobSet, point: Floats, hyper_indices: Ints, widths: Floats, rng: Any
) -> float:
    """Move a hyperparameter and the blobs with it, which takes them through the neck of a funnel.

    The blobs keep their positions between two quantiles of their prior.
    """
    count, size = int(point[blobs.count]), blobs.indices.shape[1]
    lower, upper = np.full(size, 0.2), np.full(size, 0.8)
    low, high = call_graph(blobs.quantiles, point, lower), call_graph(blobs.quantiles, point, upper)
    index = hyper_indices[draw_index(len(hyper_indices), rng)]
    point[index] += widths[index] * 10 ** (-1.5 * rng.random()) * rng.standard_normal()
    new_low, new_high = (
        call_graph(blobs.quantiles, point, lower),
        call_graph(blobs.quantiles, point, upper),
    )
    jacobian = 0.0
    for i in range(size):
        if new_low[i] == low[i] and new_high[i] == high[i]:
            continue
        stretch = (new_high[i] - new_low[i]) / (high[i] - low[i])
        jacobian += count * np.log(stretch)
        for index in blobs.indices[:count, i]:
            point[index] = new_low[i] + stretch * (point[index] - low[i])
    return jacobian
