"""Triangular meshes for a pixelised source, and the smoothness priors on them.

Lengths are in the frame that moves with the source (`ops.standardise`).
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu
from scipy.spatial import Delaunay, distance

from pymc_lensing import ops
from pymc_lensing.data.records import Record
from pymc_lensing.data.validation import Floats, Ints

_DEPTHS = range(2, 10)  # the quadtree starts from 4 x 4 cells
_TIE_BREAKING_SHEAR = np.array([[1, 0], [1e-4, 1 + 3e-5]])


def _add_edge(nodes: Floats, extent: float, count_per_side: int) -> Floats:
    """Append the points on the edge of a square of half-width `extent`."""
    along = np.linspace(-1, 1, count_per_side, endpoint=False)
    side = extent * (along - 1j * (1 + 1e-3 * (1 - along**2)))  # bowed, so never collinear
    edge = np.concatenate([side * 1j**quarter for quarter in range(4)])
    return np.vstack([nodes, np.column_stack([edge.real, edge.imag])])


class Mesh(Record):
    """Triangles over `points`: the first `node_count` are free, and the source is zero at the rest."""

    def __init__(self, points: Floats, node_count: int, splitting: float = np.nan) -> None:
        self.points, self.nodes, self.splitting = points, points[:node_count], splitting
        # Nodes on a lattice are cocircular in fours, where rounding would choose each diagonal.
        delaunay = Delaunay(self.points @ _TIE_BREAKING_SHEAR)
        self.triangles = delaunay.simplices.astype(np.int64)
        vertices = np.insert(self.points[self.triangles], 2, 1.0, axis=2)
        self.areas = np.abs(np.linalg.det(vertices)) / 2
        self.affine = np.ascontiguousarray(np.linalg.inv(vertices).swapaxes(1, 2))
        self.neighbours = delaunay.neighbors.astype(np.int64)
        self.corners = np.where(self.triangles < node_count, self.triangles, -1)

    def __len__(self) -> int:
        return len(self.nodes)

    @classmethod
    def build_regular(cls, node_count: int, extent: float) -> Self:
        """The square grid whose size is nearest to `node_count`."""
        side = round(node_count**0.5)
        axis = np.linspace(-extent, extent, side + 2)[1:-1]
        grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
        return cls(_add_edge(grid, extent, side + 1), len(grid))

    @classmethod
    def build_quadtree(cls, node_count: int, extent: float, rays: Floats, counts: Floats) -> Self:
        """Split every cell that receives `splitting` image pixels or more (Dye et al., 3.3).

        Each ray counts for `counts` pixels. The splitting is the least that `node_count` allows.
        """
        finest = 2 ** _DEPTHS[-1]
        received = np.histogram2d(
            rays[0], rays[1], finest, [(-extent, extent)] * 2, weights=counts
        )[0]
        levels = [
            received.reshape(2**depth, finest >> depth, 2**depth, -1).sum(axis=(1, 3))
            for depth in _DEPTHS
        ]
        ranked = np.sort(np.concatenate([level.ravel() for level in levels[:-1]]))[::-1]
        splitting = max(ranked[(node_count - levels[0].size) // 3], counts.max())
        leaves, exists = [], np.ones(levels[0].shape, bool)
        for level in levels:
            split = exists & (level > splitting) & (len(level) < finest)
            leaves.append(extent * ((2 * np.argwhere(exists & ~split) + 1) / len(level) - 1))
            exists = split.repeat(2, axis=0).repeat(2, axis=1)
        nodes = np.vstack(leaves)
        return cls(_add_edge(nodes, extent, 6), len(nodes), float(splitting))

    def interpolate(self, values: Floats, rays: Floats) -> Floats:
        return np.asarray(
            ops.interpolate.evaluate(values, rays, self.affine, self.neighbours, self.corners)
        )

    @property
    def rim_indices(self) -> Any:
        """The free nodes next to the edge."""
        touching = self.corners[(self.corners < 0).any(axis=1)]
        return np.unique(touching[touching >= 0])

    def _build_stiffness(self, weights: Floats) -> Any:
        """The integral of the squared gradient, with a weight for each triangle."""
        gradients = self.affine[:, :, :2]
        local = np.einsum("t,tik,tjk->tij", weights * self.areas, gradients, gradients)
        rows, columns = np.broadcast_arrays(self.triangles[:, :, None], self.triangles[:, None, :])
        matrix = sparse.coo_array((local.ravel(), (rows.ravel(), columns.ravel()))).tocsc()
        return matrix[: len(self), : len(self)]

    @property
    def _node_areas(self) -> Floats:
        return np.bincount(self.triangles.ravel(), np.repeat(self.areas / 3, 3))[: len(self)]

    def blur_values(self, values: Floats, sigma: float) -> Floats:
        kernel = np.exp(distance.cdist(self.nodes, self.nodes, "sqeuclidean") / (-2 * sigma**2))
        return np.asarray(kernel @ (self._node_areas * values) / (kernel @ self._node_areas))

    def build_smoothness(
        self, order: int, brightness: Floats | None = None, floor: float = 0.03
    ) -> Smoothness:
        """The squared gradient (order 1) or Laplacian (2), relaxed where `brightness` is bright.

        `floor` is the prior's scale on empty sky, against that at the peak of `brightness`.
        """
        prior_scale = np.ones(len(self.points))
        if brightness is not None and brightness.max() > 0:
            prior_scale[:] = floor
            prior_scale[: len(self)] += np.clip(brightness / brightness.max(), 0, None)
        rigidity = 1 / prior_scale[self.triangles].mean(axis=1)
        if order == 1:
            matrix = self._build_stiffness(rigidity**2)
        else:
            stiffness = self._build_stiffness(rigidity)
            matrix = stiffness @ sparse.diags_array(1 / self._node_areas) @ stiffness
        factors = splu(matrix.tocsc())
        log_determinant = float(np.log(np.abs(factors.U.diagonal())).sum())
        lower = sparse.tril(matrix, format="coo")
        return Smoothness(self, lower.data, np.array(lower.coords, np.int64), log_determinant)


@dataclass(frozen=True)
class Smoothness:
    """The regularisation matrix H of a mesh, by the entries of its lower triangle."""

    mesh: Mesh
    entries: Floats
    entry_indices: Ints  # rows, then columns
    log_determinant: float
