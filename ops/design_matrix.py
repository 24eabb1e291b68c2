"""The design matrix A of a pixelised source, whose columns are the blurred images of its nodes.

A is never stored. It is built for one 4 x 8 tile of the image at a time, on the few nodes that
contribute to that tile, so memory does not grow with the image or the PSF.

A `Mapping` is a compressed sparse row matrix of interpolation weights, from nodes to traced pixels,
with the triangle of each ray. A `Block` is one tile of A': its `rows`, the column of A for each
row, the row index for each column of A, and 1 / sigma at the tile's pixels.
"""

from collections import namedtuple
from typing import Any

import numpy as np

from pymc_lensing.ops._numba.jit import Floats, Ints, inline, jit_internal, jit_no_alloc
from pymc_lensing.ops._numba.simd import NARROW, accumulate, load, store
from pymc_lensing.ops.interpolation import compute_barycentric, locate_rays

TILE = TILE_HEIGHT, TILE_WIDTH = 4, 8
TILE_AREA = TILE_HEIGHT * TILE_WIDTH

Mapping = namedtuple("Mapping", "starts nodes weights triangles")
DesignMatrix = namedtuple(
    "DesignMatrix", "mapping node_count ray_indices tiles psf_strips inverse_sigma templates"
)
Block = namedtuple("Block", "rows columns row_indices inverse_sigma")


@jit_internal
def _map_pixels(
    rays: Floats, per_pixel: int, affine: Floats, neighbours: Ints, corners: Ints, node_count: int
) -> Mapping:
    triangles = locate_rays(rays, affine, neighbours)
    starts = np.zeros(len(triangles) // per_pixel + 1, np.int64)
    nodes, weights = np.empty(3 * len(triangles), np.int64), np.empty(3 * len(triangles))
    last_entry, end = np.full(node_count, -1), 0
    for pixel in range(len(starts) - 1):
        for ray in range(pixel * per_pixel, (pixel + 1) * per_pixel):
            triangle = triangles[ray]
            for corner in range(3):
                node = corners[triangle, corner] if triangle >= 0 else -1
                if node < 0:
                    continue
                if last_entry[node] < starts[pixel]:
                    last_entry[node], nodes[end], weights[end] = end, node, 0.0
                    end += 1
                weight = compute_barycentric(affine, triangle, corner, rays[0, ray], rays[1, ray])
                weights[last_entry[node]] += weight / per_pixel
        starts[pixel + 1] = end
    return Mapping(starts, nodes, weights, triangles)


@jit_internal
def _build_psf_strips(psf: Floats) -> Floats:
    """Return the PSF in strips one tile wide, so that a pixel's image on a tile is contiguous."""
    height, width = psf.shape
    strips = np.zeros((width + TILE_WIDTH - 1, height + 2 * (TILE_HEIGHT - 1), TILE_WIDTH))
    for y in range(height):
        for x in range(width):
            for column in range(TILE_WIDTH):
                strips[width - 1 - x + column, y + TILE_HEIGHT - 1, column] = psf[y, x]
    return strips


@inline
def add_scaled(target: Floats, source: Floats, factor: float) -> None:
    for start in range(0, TILE_AREA, NARROW):
        store(target, start, load(target, start) + factor * load(source, start))


@inline
def blur_tile(design: DesignMatrix, tile: int, block: Block, sums: Floats, adjoint: bool) -> None:
    """Add each mapped pixel's blurred image to `block.rows`.

    If `adjoint`, read a gradient from `block.rows` instead, and add that of each mapping weight to
    its row of partial `sums`.
    """
    width, strip_height, _ = design.psf_strips.shape
    height = strip_height - TILE_HEIGHT + 1
    starts, nodes, weights, _ = design.mapping
    top, left = design.tiles[tile, TILE_AREA], design.tiles[tile, TILE_AREA + 1]
    rows, strips = block.rows.reshape(-1), design.psf_strips.reshape(-1)
    for y in range(height):
        # The PSF of a pixel in row y is zero on the rest of the tile.
        first = max(y - height + TILE_HEIGHT, 0) * TILE_WIDTH // NARROW * NARROW
        for start in range(first, min(y + 1, TILE_HEIGHT) * TILE_WIDTH, NARROW):
            for x, pixel in enumerate(design.ray_indices[top + y, left : left + width]):
                if pixel < 0:
                    continue
                psf = load(strips, (x * strip_height + height - 1 - y) * TILE_WIDTH + start)
                for entry in range(np.uint64(starts[pixel]), np.uint64(starts[pixel + 1])):
                    index = block.row_indices[np.uint64(nodes[entry])] * TILE_AREA + start
                    if adjoint:
                        accumulate(sums, entry, psf * load(rows, index))
                    else:
                        store(rows, index, load(rows, index) + weights[entry] * psf)


@inline
def gather_tile(vector: Floats, pixels: Ints, out: Floats) -> None:
    for i in range(TILE_AREA):
        out[i] = vector[pixels[i]] if pixels[i] >= 0 else 0.0


@inline
def whiten_rows(rows: Floats, inverse_sigma: Floats) -> None:
    for row in range(len(rows)):
        for start in range(0, TILE_AREA, NARROW):
            store(rows[row], start, load(rows[row], start) * load(inverse_sigma, start))


@jit_internal
def allocate_block(design: DesignMatrix) -> Block:
    size = design.node_count + len(design.templates)
    columns, row_indices = np.empty(size, np.int64), np.empty(size, np.int64)
    return Block(np.empty((size, TILE_AREA)), columns, row_indices, np.empty(TILE_AREA))


@jit_no_alloc
def build_block(design: DesignMatrix, tile: int, block: Block) -> int:
    """Write one tile of A' to `block`, and return its row count.

    If most columns of A are non-zero on the tile, all are included, which avoids a scatter.
    """
    rows, columns, row_indices, inverse_sigma = block
    starts, nodes, _, _ = design.mapping
    top, left = design.tiles[tile, TILE_AREA], design.tiles[tile, TILE_AREA + 1]
    row_indices[:] = 0  # first holds a flag for each non-zero column
    for y in range(design.psf_strips.shape[1] - TILE_HEIGHT + 1):
        low, high = len(starts), 0  # the pixel indices in an image row are consecutive
        for pixel in design.ray_indices[top + y, left : left + len(design.psf_strips)]:
            if pixel >= 0:
                low, high = min(low, pixel), pixel + 1
        for node in nodes[starts[min(low, high)] : starts[high]]:
            row_indices[np.uint64(node)] = 1
    nonzero_count = row_count = 0
    for flag in row_indices:
        nonzero_count += flag
    is_dense = nonzero_count > 0.85 * design.node_count
    for column in range(len(row_indices)):
        is_included = is_dense | (row_indices[column] > 0) | (column >= design.node_count)
        row_indices[column], columns[row_count] = row_count, column
        row_count += is_included
    rows.reshape(-1)[: row_count * TILE_AREA].fill(0.0)
    blur_tile(design, tile, block, rows, False)
    pixels = design.tiles[tile]
    for k in range(len(design.templates)):
        gather_tile(design.templates[k], pixels, rows[row_indices[design.node_count + k]])
    gather_tile(design.inverse_sigma, pixels, inverse_sigma)
    whiten_rows(rows[:row_count], inverse_sigma)
    return row_count


@jit_internal
def build_system(
    rays: Floats, data: Floats, noise_scale: float, constants: Any
) -> tuple[DesignMatrix, Floats]:
    """Return A and the whitened data d."""
    sigma, templates, ray_indices, tiles, psf, per_pixel, affine, neighbours, corners = constants
    node_count = corners.max() + 1
    mapping = _map_pixels(rays, per_pixel, affine, neighbours, corners, node_count)
    inverse_sigma, whitened_data = np.empty(len(data)), np.empty(len(data))
    for i in range(len(data)):
        inverse_sigma[i] = 1 / (noise_scale * sigma[i])
        whitened_data[i] = data[i] * inverse_sigma[i]
    strips = _build_psf_strips(psf)
    design = DesignMatrix(mapping, node_count, ray_indices, tiles, strips, inverse_sigma, templates)
    return design, whitened_data


@jit_internal
def backpropagate_rays(
    design: DesignMatrix, grad_mapping: Floats, per_pixel: int, affine: Floats, corners: Ints,
    grad_rays: Floats,
) -> None:  # fmt: skip
    """Add to `grad_rays`, given minus the gradient with respect to `design.mapping.weights`."""
    starts, nodes, _, triangles = design.mapping
    grad_nodes = np.zeros(design.node_count + 1)  # index -1, a boundary node, stays zero
    for pixel in range(len(starts) - 1):
        for entry in range(starts[pixel], starts[pixel + 1]):
            grad_nodes[nodes[entry]] = -grad_mapping[entry] / per_pixel
        for ray in range(pixel * per_pixel, (pixel + 1) * per_pixel):
            triangle = triangles[ray]
            if triangle >= 0:
                for corner in range(3):
                    grad_weight = grad_nodes[corners[triangle, corner]]
                    grad_rays[0, ray] += grad_weight * affine[triangle, corner, 0]
                    grad_rays[1, ray] += grad_weight * affine[triangle, corner, 1]
