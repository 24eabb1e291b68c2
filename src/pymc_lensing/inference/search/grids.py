"""Meshes and brightness priors that are adapted to a lens."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pymc_lensing.data.imaging import MIN_PIXELS
from pymc_lensing.data.validation import Floats
from pymc_lensing.inference.search import thresholds
from pymc_lensing.inference.search.surrogate import SurrogateModel, invert_on_regular_mesh
from pymc_lensing.models.band import Band, BandArrays
from pymc_lensing.models.pixels.grid import MeshOptions, MeshScan, SourceGrid
from pymc_lensing.models.pixels.inversion import Inversion
from pymc_lensing.models.pixels.mesh import Mesh, Smoothness
from pymc_lensing.sampling.optimisation import Mode
from pymc_lensing.sampling.thread_pool import ThreadPool

_OUTLINE_BLUR = 0.6  # rms radii of the source
_EXTENT_STEPS_PER_OCTAVE = 16  # the extent is rounded, so that rounding errors move no node
_REGULAR_EXTENTS = (2.5, 3.5, 5.0)


def build_quadtrees(inversion: Inversion, node_counts: Sequence[int], order: int = 1) -> list[Mesh]:
    """Return meshes that cover the traced mask, finest where it is magnified and bright."""
    footprint = inversion.arrays.footprint
    rays = inversion.framed_rays[:, footprint.share_among_rays(np.ones(len(footprint.values))) > 0]
    octaves = np.log2(np.clip(np.percentile(np.abs(rays).max(axis=0), 90), 4, 16))
    extent = float(2 ** (np.round(_EXTENT_STEPS_PER_OCTAVE * octaves) / _EXTENT_STEPS_PER_OCTAVE))
    light = np.clip(inversion.mesh.interpolate(inversion.fit_uniform_source(order), rays), 0, None)
    counts = 0.02 + light / max(light.max(), np.finfo(float).tiny)
    counts /= counts.mean() * footprint.per_pixel
    return [Mesh.build_quadtree(node_count, extent, rays, counts) for node_count in node_counts]


def adapt_inversion(
    coarse: Inversion, node_count: int = thresholds.ADAPTED_NODE_COUNT
) -> tuple[Inversion, Smoothness]:
    """Return the same problem on a quadtree, and a prior that follows its brightness."""
    inversion = coarse.replace_mesh(*build_quadtrees(coarse, [node_count]))
    return inversion, inversion.mesh.build_smoothness(1, inversion.fit_uniform_source())


def compute_adapted_evidence_ratio(arrays: BandArrays, rays: Floats) -> float:
    inversion, smoothness = adapt_inversion(invert_on_regular_mesh(arrays, rays))
    return inversion.maximise_evidence(smoothness).log_evidence_ratio


def fit_brightness_priors(inversion: Inversion, options: MeshOptions) -> dict[bool, Floats]:
    """Return a blurred pilot source, by whether its peaks are kept.

    It is fitted twice, as uniform smoothness leaves some of the arcs to the lens light.
    """
    mesh = inversion.mesh
    first_outline = mesh.blur_values(inversion.fit_uniform_source(options.order), _OUTLINE_BLUR)
    pilot = inversion.maximise_evidence(
        options.build_smoothness(mesh, first_outline, "brightness")
    ).node_values
    outline = mesh.blur_values(pilot, _OUTLINE_BLUR)
    return {False: outline, True: np.maximum(outline, pilot)}


def estimate_peak(values: Floats) -> float:
    """Return the top of a parabola through the highest of evenly spaced values and its neighbours."""
    index = int(np.argmax(values))
    if not 0 < index < len(values) - 1 or not np.isfinite(values[[index - 1, index + 1]]).all():
        return float(values[index])
    left, middle, right = values[index - 1 : index + 2]
    return float(middle + (right - left) ** 2 / (8 * (2 * middle - left - right)))


def _choose_grid(coarse: Inversion, options: MeshOptions, pool: ThreadPool) -> SourceGrid:
    """Choose the brightness prior, and the splitting or a regular mesh's size and extent, by evidence."""
    priors = fit_brightness_priors(coarse, options)
    outline_ratio, peak_ratio = (
        coarse.maximise_evidence(
            options.build_smoothness(coarse.mesh, prior, "brightness")
        ).log_evidence_ratio
        for prior in priors.values()
    )
    includes_peaks = peak_ratio > outline_ratio + thresholds.MIN_PEAK_PRIOR_GAIN_NATS
    node_counts = (options.nodes,) if options.nodes else thresholds.NODE_COUNTS
    if options.mesh == "adaptive":
        meshes = build_quadtrees(coarse, node_counts, options.order)
    else:
        meshes = [
            Mesh.build_regular(count, extent)
            for count in node_counts
            for extent in _REGULAR_EXTENTS
        ]
    inversions = pool.map_tasks(coarse.replace_mesh, meshes)
    node_priors = [coarse.mesh.interpolate(priors[includes_peaks], mesh.nodes.T) for mesh in meshes]
    smoothnesses = list(map(options.build_smoothness, meshes, node_priors, strict=True))
    weights = inversions[0].maximise_evidence(smoothnesses[0]).weight * np.exp(
        np.linspace(-2, 2, 11)
    )
    ratios = pool.map_tasks(
        lambda index: inversions[index].compute_log_evidence_ratios(smoothnesses[index], weights),
        range(len(meshes)),
    )
    peaks = np.array([estimate_peak(row) for row in ratios])
    chosen = np.argmax(peaks >= peaks.max() - thresholds.MIN_REFINEMENT_GAIN_NATS)
    arrays, scan = coarse.arrays, MeshScan(meshes, weights, np.array(ratios))
    return SourceGrid(
        meshes[chosen],
        arrays.frame_weights,
        node_priors[chosen],
        arrays.psf_wing_light,
        includes_peaks,
        scan,
    )


def _fit_frame_weights(surrogate: SurrogateModel, mode: Mode, arrays: BandArrays) -> Floats:
    """Return the weights that set the source's frame: a model of the arcs, before the PSF.

    A model, unlike the data, holds nothing that the lens cannot focus. With the PSF left in, a
    lens could shrink the source within its frame, and the evidence would reward that.
    """
    footprint, mesh = arrays.footprint, Mesh.build_regular(324, 3.5)
    first = surrogate.invert_image(mode.point, arrays, mesh)
    model = arrays.data.with_image(
        footprint.unflatten(first.render_image(first.fit_uniform_source()))
    )
    weights = model.arcs()[arrays.data.mask]
    fine, smoothness = adapt_inversion(
        surrogate.invert_image(mode.point, arrays.replace_frame(weights), mesh)
    )
    brightness = fine.mesh.interpolate(
        fine.maximise_evidence(smoothness).node_values, fine.framed_rays
    )
    sharp = footprint.unblurred(brightness).clip(0) * (weights > 0)
    return sharp / sharp.sum() if np.count_nonzero(sharp) >= MIN_PIXELS else weights


def build_grid(
    surrogate: SurrogateModel, options: MeshOptions, mode: Mode, band: Band
) -> SourceGrid:
    """Return a grid for one band, made around the lens of `mode`."""
    arrays = band.psf_core_arrays.replace_frame(
        _fit_frame_weights(surrogate, mode, band.psf_core_arrays)
    )
    fine = adapt_inversion(
        surrogate.invert_image(mode.point, arrays, Mesh.build_regular(400, 5.0))
    )[0]
    mesh, defaults = fine.mesh, MeshOptions()
    smoothness = defaults.build_smoothness(mesh, fit_brightness_priors(fine, defaults)[False])
    mode = surrogate.refine_mode(mode, arrays, smoothness)
    if arrays.data.psf.shape != band.data.psf.shape:
        full_psf = surrogate.invert_image(
            mode.point, band.arrays.replace_frame(arrays.frame_weights), mesh
        )
        node_values = full_psf.maximise_evidence(smoothness).node_values
        core_image = surrogate.invert_image(mode.point, arrays, mesh).render_image(node_values)
        arrays = replace(arrays, psf_wing_light=full_psf.render_image(node_values) - core_image)
    return _choose_grid(surrogate.invert_image(mode.point, arrays, mesh), options, surrogate.pool)


def refit_brightness_prior(
    surrogate: SurrogateModel, options: MeshOptions, mode: Mode, band: Band, grid: SourceGrid
) -> tuple[Mode, SourceGrid]:
    """Return the mode refined on a grid, and the grid with a brightness prior for that lens."""
    arrays = grid.build_arrays(band, uses_psf_core=True)

    def fit_prior(lens: Mode) -> Floats:
        inversion = surrogate.invert_image(lens.point, arrays, grid.mesh)
        return fit_brightness_priors(inversion, options)[grid.prior_includes_peaks]

    mode = surrogate.refine_mode(
        mode, arrays, options.build_smoothness(grid.mesh, fit_prior(mode), "brightness")
    )
    return mode, replace(grid, brightness_prior=fit_prior(mode))
