"""The part of a blobby posterior that lies around the blobs that the data demand."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from pymc_lensing.data.records import Record
from pymc_lensing.data.validation import Floats, Ints
from pymc_lensing.inference.joint_density import JointDensity
from pymc_lensing.sampling.density import Density
from pymc_lensing.sampling.optimisation import Mode, estimate_covariance, maximise_density

_SCATTER_WINDOW_WIDTH = 0.3  # prior widths


@dataclass(frozen=True)
class AnchorCells:
    """An ellipsoid for each anchor, in one slot's coordinates."""

    means: Floats
    precisions: Floats
    volumes: Floats

    @classmethod
    def from_moments(cls, means: Floats, covariances: Floats) -> AnchorCells:
        return cls(means, np.linalg.inv(covariances), np.linalg.slogdet(covariances)[1])

    def compute_costs(self, blobs: Floats) -> tuple[Floats, Floats]:
        """For each blob and anchor: the squared distance, and that as a log density."""
        offsets = blobs[..., None, :] - self.means
        squared = np.einsum("...ad,ade,...ae->...a", offsets, self.precisions, offsets)
        return squared, squared + self.volumes

    def assign_labels(self, blobs: Floats) -> Ints:
        """Each blob's nearest anchor, or -1 if that is far away."""
        if not len(self.means):
            return np.full(blobs.shape[:-1], -1)
        squared, costs = self.compute_costs(blobs)
        nearest = costs.argmin(axis=-1)
        near = np.take_along_axis(squared, nearest[..., None], -1)[..., 0] < 8 * blobs.shape[-1]
        return np.where(near, nearest, -1)


@dataclass(frozen=True)
class BlobMode(Record):
    """A mode, over the model's whole vector, and Laplace's estimate of its ln Z."""

    counts: tuple[int, ...]
    mode: Mode
    log_evidence: float


class WindowedPosterior:
    """The posterior with exactly `counts` blobs, times a window.

    The window keeps the blobs' scatters moderate, which removes the funnels of the hierarchy. Once
    narrowed, it also damps the posterior's long tails, and keeps each blob by its own anchor, which
    leaves one of the labellings.
    """

    def __init__(self, joint: JointDensity, density: Density, counts: tuple[int, ...]) -> None:
        self.joint, self.density, self.counts, vector = joint, density, counts, joint.vector
        used = [
            layout.indices[:count] for layout, count in zip(joint.blob_layouts, counts, strict=True)
        ]
        self.indices = np.concatenate([*joint.non_blob_indices, *map(np.ravel, used)])
        position = np.zeros(vector.size, int)
        position[self.indices] = np.arange(len(self.indices))
        self.blob_indices = [position[indices] for indices in used]
        self.count_indices = [layout.count_index for layout in joint.blob_layouts]
        self.log_labellings = float(special.gammaln(np.add(counts, 1)).sum())
        self.cells: list[AnchorCells] = []
        median, self.prior_width = (
            vector.prior_median[self.indices],
            vector.prior_width[self.indices],
        )
        width = self.prior_width
        active_parts = [
            layout.part for layout, count in zip(joint.blob_layouts, counts, strict=True) if count
        ]
        scatters = vector.find_ancestor_indices(
            [scatter for part in active_parts for scatter in part.scatters]
        )
        self._is_scatter = np.isin(self.indices, scatters)
        self._gaussian_windows = [
            (
                median + 0.2 * width,
                np.diag(self._is_scatter * (_SCATTER_WINDOW_WIDTH * width) ** -2),
            )
        ]

    def embed(self, points: Floats) -> Floats:
        """The model's whole vectors."""
        full_points = np.tile(self.joint.vector.prior_median, (len(points), 1))
        full_points[:, self.indices], full_points[:, self.count_indices] = points, self.counts
        return full_points

    def restrict(self, mode: Mode) -> Mode:
        block = np.ix_(self.indices, self.indices)
        return Mode(mode.point[self.indices], mode.covariance[block], mode.logp)

    def extend(self, mode: Mode) -> Mode:
        covariance = np.diag((0.02 * self.joint.vector.prior_width) ** 2)
        covariance[np.ix_(self.indices, self.indices)] = mode.covariance
        return Mode(self.embed(mode.point[None])[0], covariance, mode.logp)

    def narrow_window(self, mean: Floats, covariance: Floats, damping: float) -> None:
        self.cells = [
            AnchorCells.from_moments(
                mean[indices], covariance[indices[:, :, None], indices[:, None, :]]
            )
            for indices in self.blob_indices
        ]
        self._gaussian_windows[1:] = [(mean, damping * np.linalg.inv(covariance))]

    def _compute_log_window(self, points: Floats) -> tuple[Floats, Floats]:
        """Return the window's logarithm, and its gradient."""
        terms = [
            (centre - points, (centre - points) @ precision)
            for centre, precision in self._gaussian_windows
        ]
        log = -0.5 * np.sum(
            [offset * gradient_term for offset, gradient_term in terms], axis=(0, 2)
        )
        for cells, indices in zip(self.cells, self.blob_indices, strict=False):
            log[
                (cells.assign_labels(points[:, indices]) != np.arange(len(indices))).any(axis=1)
            ] = -np.inf
        return log, np.sum([gradient_term for _, gradient_term in terms], axis=0)

    def compute_mean_window(self, full_points: Floats) -> float:
        """Over draws from the whole posterior, whose blobs may come in any number and order."""
        points = full_points[(full_points[:, self.count_indices] == self.counts).all(axis=1)][
            :, self.indices
        ]
        for cells, indices in zip(self.cells, self.blob_indices, strict=True):
            order = np.argsort(cells.assign_labels(points[:, indices]), axis=1)
            points[:, indices] = np.take_along_axis(points[:, indices], order[..., None], axis=1)
        return float(np.exp(self._compute_log_window(points)[0]).sum() / len(full_points))

    def compute_logp(self, points: Floats) -> Floats:
        return self.density.compute_logp(self.embed(points)) + self._compute_log_window(points)[0]

    def compute_logp_and_gradient(self, points: Floats) -> tuple[Floats, Floats]:
        logp, gradient = self.density.compute_logp_and_gradient(self.embed(points))
        log_window, gradient_term = self._compute_log_window(points)
        return logp + log_window, gradient[:, self.indices] + gradient_term

    def maximise_over(
        self, free_indices: Ints, points: list[Floats], step_count: int
    ) -> list[Floats]:
        """Optimise from whole vectors with all other coordinates held. The best comes first."""
        covariance = np.diag(np.isin(self.indices, free_indices) * (0.02 * self.prior_width) ** 2)
        modes = maximise_density(
            self, [Mode(p[self.indices], covariance) for p in points], step_count, 0.05
        )
        return list(self.embed(np.array([mode.point for mode in modes])))

    def find_best_mode(self, starts: list[Mode]) -> Mode:
        """The best mode from these starts. All span the whole vector."""
        best = maximise_density(
            self, list(map(self.restrict, starts)), 60 + len(self.indices), 0.05
        )[0]
        return self.extend(maximise_density(self, [best], 3 * len(self.indices), 0.01)[0])

    def estimate_laplace_evidence(self, mode: Mode) -> BlobMode:
        best = estimate_covariance(self, self.restrict(mode))
        for _ in range(2):  # the measured curvature may show that the optimisation had stalled
            if (higher := maximise_density(self, [best], 100, 0.003)[0]).logp < best.logp + 0.3:
                break
            best = estimate_covariance(self, higher)
        window = -np.log(_SCATTER_WINDOW_WIDTH) * self._is_scatter.sum()  # about what it hides
        total = np.nan_to_num(best.log_mass + window + self.log_labellings, nan=-np.inf)
        return BlobMode(self.counts, self.extend(best), float(total))
