"""Finding the blobs that the data demand."""

import numpy as np

from pymc_lensing.data.validation import Floats
from pymc_lensing.inference.blobs.window import BlobMode, WindowedPosterior
from pymc_lensing.inference.joint_density import JointDensity
from pymc_lensing.inference.search.residual_peaks import ResidualPeakFinder
from pymc_lensing.sampling.density import Density
from pymc_lensing.sampling.optimisation import Mode, maximise_density

_BLOB_ACCEPTANCE_GAIN_NATS = (
    100.0  # nats: a blob that gains this much is kept with no estimate of the evidence
)
_EMPTY_SOURCE_PENALTY_NATS = 6.0


class GreedyBlobFit:
    def __init__(self, joint: JointDensity, density: Density) -> None:
        self.joint, self.density = joint, density
        self._source_layouts = [layout for layout in joint.blob_layouts if layout.is_light]

    def build_target(self, point: Floats) -> WindowedPosterior:
        """For the counts that a whole vector holds."""
        counts = tuple(int(point[layout.count_index]) for layout in self.joint.blob_layouts)
        return WindowedPosterior(self.joint, self.density, counts)

    def _compute_penalised_evidence(self, fit: BlobMode) -> float:
        """A blob must gain a nat to be an anchor. Any that gains less is left to the births.

        Chains enter and leave the empty source slowly, so that anchors only when it clearly wins.
        """
        is_source_empty = any(
            not fit.mode.point[layout.count_index] for layout in self._source_layouts
        )
        return fit.log_evidence - sum(fit.counts) - _EMPTY_SOURCE_PENALTY_NATS * is_source_empty

    def fit_hyperparameters(self, points: list[Floats]) -> list[Floats]:
        """They come to the blobs first, or they would drag the blobs to themselves."""
        return self.build_target(points[0]).maximise_over(
            self.joint.non_blob_indices[0], points, 40
        )

    def _propose_blobs(self, finder: ResidualPeakFinder, point: Floats) -> list[Floats]:
        [layout], point = self._source_layouts, point.copy()
        last = int(point[layout.count_index])
        point[layout.indices[last]], point[layout.count_index] = point[layout.indices[0]], last + 1
        return self.fit_hyperparameters(finder.propose_points(point, last, layout.indices[last]))

    def _add_blob(self, finder: ResidualPeakFinder, fixed_lens_point: Floats) -> Floats:
        """With one more blob, and the blobs fitted behind the same lens."""
        points, [layout] = self._propose_blobs(finder, fixed_lens_point), self._source_layouts
        free, step_count = (
            np.append(self.joint.non_blob_indices[0], layout.indices),
            85 + 25 * int(fixed_lens_point[layout.count_index]),
        )
        return self.build_target(points[0]).maximise_over(free, points, step_count)[0]

    def _fit_source(self, start: Mode) -> BlobMode:
        """Add blobs where the residuals are brightest, while the evidence rises.

        Too few blobs would bend the lens to fit, so one line of fits holds the search's lens.
        """
        assert self.joint.blob_source_system
        [layout], finder = (
            self._source_layouts,
            ResidualPeakFinder(self.joint.vector, self.joint.blob_source_system),
        )
        covariance, fixed_lens_point, max_count = (
            start.covariance.copy(),
            start.point,
            len(layout.indices),
        )
        covariance[layout.indices, layout.indices] = (
            0.02 * self.density.prior_width[layout.indices]
        ) ** 2
        while fixed_lens_point[layout.count_index] < max_count:
            grown = self._add_blob(finder, fixed_lens_point)
            if (
                not np.diff(self.density.compute_logp(np.array([fixed_lens_point, grown])))
                > _BLOB_ACCEPTANCE_GAIN_NATS
            ):
                break
            fixed_lens_point = grown
        target = self.build_target(fixed_lens_point)
        best = target.estimate_laplace_evidence(
            latest := target.find_best_mode([Mode(fixed_lens_point, covariance)])
        )
        while fixed_lens_point[layout.count_index] < min(
            max_count, best.mode.point[layout.count_index] + 2
        ):
            fixed_lens_point = self._add_blob(finder, fixed_lens_point)
            others, target = (
                self._propose_blobs(finder, latest.point)[:2],
                self.build_target(fixed_lens_point),
            )
            latest = target.find_best_mode(
                [Mode(point, covariance) for point in [fixed_lens_point, *others]]
            )
            if latest.logp < best.mode.logp and best.mode.point[layout.count_index]:
                break
            best = max(
                best, target.estimate_laplace_evidence(latest), key=self._compute_penalised_evidence
            )
        return best

    def _measure_mode(self, start: Mode) -> BlobMode:
        target = self.build_target(start.point)
        return target.estimate_laplace_evidence(target.find_best_mode([start]))

    def _remove_blob(self, fit: BlobMode, index: int, blob: int) -> Mode:
        """A short optimisation after one blob is taken away."""
        layout, order = self.joint.blob_layouts[index], np.arange(len(fit.mode.point))
        order[layout.indices[blob]] = layout.indices[fit.counts[index] - 1]
        start = Mode(fit.mode.point[order], fit.mode.covariance[np.ix_(order, order)])
        start.point[layout.count_index] -= 1
        target = self.build_target(start.point)
        return target.extend(maximise_density(target, [target.restrict(start)], 100, 0.1)[0])

    def find_anchors(self, start: Mode) -> BlobMode:
        """From the search's lens and clumps: add the source's blobs, then prune both kinds."""
        best = self._fit_source(start) if self._source_layouts else self._measure_mode(start)
        while True:
            candidate_modes = [
                self._remove_blob(best, index, blob)
                for index, count in enumerate(best.counts)
                for blob in range(count)
            ]
            retained_modes = sorted(candidate_modes, key=lambda mode: -mode.logp)[:2]
            fits = [
                self._measure_mode(m)
                for m in retained_modes
                if m.logp > best.mode.logp - _BLOB_ACCEPTANCE_GAIN_NATS
            ]
            if (pruned := max([best, *fits], key=self._compute_penalised_evidence)) is best:
                return best
            best = pruned

    def compute_logp_gain(self, anchors: BlobMode) -> float:
        """How much the blobs raise the log posterior, over the best fit with none."""
        empty = WindowedPosterior(self.joint, self.density, (0,) * len(anchors.counts))
        return anchors.mode.logp - empty.find_best_mode([anchors.mode]).logp
