"""A model compiled into the graphs and the layout that `run_metropolis` takes."""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt

from pymc_lensing.data.validation import Floats
from pymc_lensing.inference.joint_density import JointDensity
from pymc_lensing.inference.metropolis.kernel import (
    Graphs,
    Layout,
    LevelMixture,
    Trace,
    run_metropolis,
)
from pymc_lensing.models.light.parametric import ParametricSource
from pymc_lensing.sampling.compiled_graph import CompiledGraph
from pymc_lensing.sampling.thread_pool import ThreadPool
from pymc_lensing.tensors import Tensor


def _split_vector(whole: Tensor, sizes: list[Tensor]) -> list[Tensor]:
    ends = pt.cumsum([0, *sizes])
    return [whole[ends[i] : ends[i + 1]] for i in range(len(sizes))]


class CompiledMetropolis:
    def __init__(self, joint: JointDensity, pool: ThreadPool) -> None:
        self.joint, self.pool, vector, extra = joint, pool, joint.vector, pt.dvector()
        self._source_set, self._lens_indices, self._pixel_count = -1, np.zeros(0, int), 0
        rendering, images = [], []
        if system := joint.blob_source_system:
            source = system.source
            assert isinstance(source, ParametricSource)
            traced = dict(zip(system.rays, system.bands, strict=True))  # bands may share their rays
            pieces = _split_vector(extra, [band.tensors["points"].size for band in traced.values()])
            rays = [pieces[list(traced).index(beta)].reshape((2, -1)) for beta in system.rays]
            rendering = vector.model.replace_rvs_by_values(
                [
                    pt.concatenate([beta.ravel() for beta in traced]),
                    pt.concatenate(
                        [
                            source.build_image(band, rays[band.index], slice(1))
                            for band in system.bands
                        ]
                    ),
                ]
            )
            images = _split_vector(extra, [band.tensors["sigma"].size for band in system.bands])
            self._source_set = [layout.is_light for layout in joint.blob_layouts].index(True)
            self._lens_indices = np.setdiff1d(
                joint.find_used_indices(rendering), joint.blob_layouts[self._source_set].indices
            )
            self._pixel_count = sum(len(band.footprint.values) for band in system.bands)
        graphs = [
            pt.stack([joint.log_prior]),
            pt.stack([joint.build_log_likelihood(images)]),
            *rendering,
        ]
        self._graphs = [CompiledGraph(vector, graph, extra) for graph in graphs]
        self._log_priors = [
            CompiledGraph(vector, log_priors) for log_priors in joint.blob_log_priors
        ]
        self._quantiles = [
            CompiledGraph(vector, layout.build_prior_quantiles(vector, extra), extra)
            for layout in joint.blob_layouts
        ]

    def _build_layout(self) -> Layout:
        blob_layouts = self.joint.blob_layouts
        shapes = np.array([layout.indices.shape for layout in blob_layouts], int).reshape(-1, 2)
        rows, indices = (
            np.zeros((len(blob_layouts), 6), int),
            np.zeros((len(blob_layouts), *shapes.max(0, initial=0)), int),
        )
        for i, (layout, log_priors, quantiles) in enumerate(
            zip(blob_layouts, self._log_priors, self._quantiles, strict=True)
        ):
            is_splittable = layout.variables[0] is layout.part.parameters[layout.part.blob_keys[0]]
            rows[i] = (
                *shapes[i],
                layout.count_index,
                is_splittable,
                log_priors.native.handle,
                quantiles.native.handle,
            )
            indices[i, : shapes[i, 0], : shapes[i, 1]] = layout.indices
        widths = self.joint.vector.prior_width
        return Layout(
            rows,
            indices,
            self._source_set,
            self._lens_indices,
            self._pixel_count,
            *self.joint.non_blob_indices,
            widths,
        )

    def list_counts(self) -> Floats:
        """Every count of every set, in the shape of a bias."""
        max_count = max((len(layout.indices) for layout in self.joint.blob_layouts), default=0)
        return np.tile(np.arange(max_count + 1.0), (len(self.joint.blob_layouts), 1))

    def run_chains(
        self,
        mixture: LevelMixture,
        starts: Floats,
        record_count: int,
        thin: int,
        streams: Sequence[np.random.Generator],
    ) -> Trace:
        """Return the traces from each start, stacked."""
        handles = [compiled.native.handle for compiled in self._graphs]
        graphs, layout = Graphs(*[*handles, 0, 0][:4]), self._build_layout()
        traces = self.pool.map_evaluations(
            lambda i: run_metropolis(
                graphs, layout, mixture, starts[i].copy(), record_count, thin, streams[i]
            ),
            range(len(starts)),
        )
        return Trace(*map(np.array, zip(*traces, strict=True)))

    def run_tempered(
        self,
        states: Floats,
        move_count: int,
        beta: float,
        bias: Floats,
        streams: Sequence[np.random.Generator],
    ) -> tuple[Floats, Floats]:
        """Move each state as `LevelMixture` describes. Also returns the log-likelihoods."""
        mixture = LevelMixture(
            beta, bias, np.full(1, -np.inf), np.zeros(1), np.zeros((1, 0, 0)), 0.04
        )
        trace = self.run_chains(mixture, states, 1, move_count, streams)
        return trace.states[:, 0], trace.log_likelihoods[:, 0]

    def compute_prior_widths(self, index: int, states: Floats) -> Floats:
        """Of one slot's coordinates in a set, given each state's hyperparameters."""
        width = self.joint.blob_layouts[index].indices.shape[1]
        low, high = (self._quantiles[index](states, width, np.full(width, q)) for q in (0.16, 0.84))
        return np.asarray(abs(high - low) / 2)
