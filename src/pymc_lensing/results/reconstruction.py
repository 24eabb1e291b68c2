"""Maps of one lens system, made from posterior draws while its model is at hand."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
import xarray as xr
from scipy import signal

from pymc_lensing.data.validation import Floats
from pymc_lensing.models.band import Band, BandArrays
from pymc_lensing.models.lens_system import LensSystem
from pymc_lensing.models.light.base import BandState, Rendering
from pymc_lensing.models.pixels.grid import SourceGrid
from pymc_lensing.models.pixels.inversion import SourceFrame
from pymc_lensing.results.geometry import (
    Aperture,
    build_square_grid,
    find_critical_curves,
    integrate_critical_curve,
)
from pymc_lensing.results.stored import describe_footprint
from pymc_lensing.sampling.parameter_vector import ParameterVector
from pymc_lensing.sampling.thread_pool import ThreadPool
from pymc_lensing.tensors import Tensor

RENDERED_DRAW_COUNT, STORED_DRAW_COUNT = 96, 24
_MAP_AXIS = np.linspace(-4.5, 4.5, 151)  # in rms radii of the source
_MAP_POINTS = build_square_grid(_MAP_AXIS, _MAP_AXIS)
_FIELD_AXIS = np.linspace(-1, 1, 240)  # on which critical curves and magnification are measured
_APERTURE = Aperture()
_PLANE, _SOURCE_PLANE = ("y", "x"), ("source_y", "source_x")


class _Draw(NamedTuple):
    rendering: Rendering
    rays: Floats
    sigma: Floats
    frame: SourceFrame
    source_map: Floats
    unlensed_flux: Floats  # within each ring of the aperture
    lensed_flux: Floats
    lens_light: Floats


def _average_brightness(rays: Floats, draws: Sequence[_Draw]) -> Floats:
    """Return the mean over the draws, each in its own frame, along rays in the frame of the first."""
    framed = draws[0].frame.convert_from_arcsec(rays)
    values = [draw.rendering.brightness(draw.frame.convert_to_arcsec(framed)) for draw in draws]
    return np.asarray(np.mean(values, axis=0))


def _measure_source(band: Band, draws: Sequence[_Draw]) -> dict[str, tuple[str, Floats]]:
    unlensed = np.array([draw.unlensed_flux for draw in draws])
    ring, radii = (
        _APERTURE.find_constrained_ring(unlensed),
        np.array([draw.frame.radius for draw in draws]),
    )
    half_light = [
        np.interp(flux[ring] / 2, np.maximum.accumulate(flux), _APERTURE.edges[1:])
        for flux in unlensed
    ]
    with np.errstate(all="ignore"):
        magnification = [draw.lensed_flux[ring] for draw in draws] / unlensed[:, ring]
    return {
        "magnification": ("rendered", magnification),
        "source_flux": ("rendered", unlensed[:, ring] * (radii / band.data.pixel_scale) ** 2),
        "source_half_light_radius": ("rendered", half_light * radii),
    }


def _build_band_maps(band: Band, draws: Sequence[_Draw]) -> xr.Dataset:
    """The frame of the first draw places the source on the sky."""
    footprint, rays, frame = band.footprint, draws[0].rays, draws[0].frame
    sources = np.array([draw.source_map for draw in draws])
    lens_light = np.array([draw.lens_light for draw in draws])
    models = np.array([draw.rendering.image for draw in draws]) + lens_light
    fitted_sigma = np.sqrt(np.mean([draw.sigma**2 for draw in draws], axis=0))
    stated_sigma = footprint.sigma if band.data.noise_is_given else fitted_sigma
    rims = np.array([draw.rendering.rim_brightness for draw in draws])
    is_significant = np.abs(rims.mean(axis=0)) > 5 * rims.std(axis=0)
    planes = {
        "noise": stated_sigma,
        "model": models.mean(axis=0),
        "lens_light": lens_light.mean(axis=0),
        "fitted_noise": fitted_sigma,
        # Averaged over draws, and not of the mean model, so that a good fit expects exactly 1.
        "chi2": np.mean((footprint.values - models) ** 2, axis=0) / stated_sigma**2,
    }
    maps = (
        describe_footprint(footprint)
        .assign(
            {key: (_PLANE, footprint.unflatten(values)) for key, values in planes.items()},
        )
        .assign(
            source=(_SOURCE_PLANE, sources.mean(axis=0)),
            source_error=(_SOURCE_PLANE, sources.std(axis=0)),
            source_draws=(("kept", *_SOURCE_PLANE), sources[:STORED_DRAW_COUNT].astype(np.float32)),
            model_draws=(("kept", "pixel"), models[:STORED_DRAW_COUNT].astype(np.float32)),
            rays=(("xy", "ray"), rays.astype(np.float32)),
            ray_brightness=(
                "ray",
                _average_brightness(rays, draws[:STORED_DRAW_COUNT]).astype(np.float32),
            ),
            rim_brightness=np.max(rims.mean(axis=0)[is_significant], initial=0.0),
            source_radius=frame.radius,
        )
    )
    if band.data.wcs is not None:
        maps.attrs["wcs"] = band.data.wcs.to_header_string(relax=True)
    if parts := draws[0].rendering.parts:
        images = footprint.unflatten(np.array([footprint.blur(part(rays)) for part in parts]))
        points = frame.convert_to_arcsec(_MAP_POINTS)
        unlensed = np.reshape([part(points) for part in parts], (len(parts), *sources[0].shape))
        order = np.argsort(-np.nansum(images, axis=(1, 2)))
        maps["part_images"] = ("part", *_PLANE), images[order].astype(np.float32)
        maps["part_sources"] = ("part", *_SOURCE_PLANE), unlensed[order].astype(np.float32)
    source_x, source_y = frame.convert_to_arcsec(np.array([_MAP_AXIS, _MAP_AXIS]))
    return maps.assign(_measure_source(band, draws)).assign_coords(
        source_x=source_x, source_y=source_y
    )


def _compute_unmatched_flux_fraction(
    system: LensSystem, vector: ParameterVector, point: Floats, draws: Sequence[_Draw]
) -> float:
    """Return the light that the model puts on unfitted pixels and the first band lacks, against the arcs'."""
    data = system.bands[0].data
    is_near = np.abs(data.coordinates.T - data.centre).max(axis=-1).T < 2 * data.radius
    if not (is_outside := is_near & data.usable & ~data.mask).any():
        return 0.0
    [rays] = vector.build_evaluator(
        [system.lens.trace_rays(pt.as_tensor(data.coordinates[:, is_near]))]
    )(point)
    unblurred = np.zeros(is_near.shape)
    unblurred[is_near] = _average_brightness(rays, draws[:4])
    values, sigma = data.image[is_outside], data.noise[is_outside]
    predicted = signal.fftconvolve(unblurred, data.psf, "same")[is_outside] / sigma
    observed, power = (values - np.median(values)) / sigma, predicted @ predicted
    arc_power = ((draws[0].rendering.image / data.noise[data.mask]) ** 2).sum()
    return float(power / arc_power) if power > 100 and predicted @ observed < 0.3 * power else 0.0


def _list_state_tensors(system: LensSystem, band: Band) -> list[Tensor]:
    """Return the fields of a BandState, and then each pixel's sigma."""
    rays, noise_model = system.rays[band.index], system.noise_model
    state = BandState(
        rays,
        system.select_lensed_values(band),
        system.source.get_render_parameters(band),
        noise_model.get_scale(band),
    )
    return [*state, noise_model.build_sigma(band, system.source.build_emission(band, rays).image)]


def reconstruct_system(
    system: LensSystem,
    grids: Sequence[SourceGrid],
    vector: ParameterVector,
    points: Floats,
    rng: np.random.Generator,
    pool: ThreadPool,
) -> tuple[xr.Dataset, list[xr.Dataset]]:
    """Return what all bands share, and each band's maps. The first of `points` should be typical."""
    reference = system.bands[0].data
    x, y = (centre + 1.2 * reference.radius * _FIELD_AXIS for centre in reference.centre)
    trace_field = vector.build_evaluator(
        [system.lens.trace_rays(pt.as_tensor(build_square_grid(x, y)))]
    )
    evaluators = [
        vector.build_evaluator(_list_state_tensors(system, band)) for band in system.bands
    ]
    arrays_by_band = [
        grids[band.index].build_arrays(band) if grids else band.arrays for band in system.bands
    ]

    def render_band(
        index: int, arrays: BandArrays, point: Floats, field: Floats, rng: np.random.Generator
    ) -> _Draw:
        *fields, sigma = evaluators[index](point)
        state = BandState._make(fields)
        rendering = system.source.render(arrays, grids[index] if grids else None, state, rng)
        frame, brightness = (
            SourceFrame.measure(state.rays, arrays.ray_weights),
            rendering.brightness,
        )
        source_map = brightness(frame.convert_to_arcsec(_MAP_POINTS)).reshape(len(_MAP_AXIS), -1)
        unlensed = _APERTURE.sum_unlensed_flux(
            brightness(frame.convert_to_arcsec(_APERTURE.points))
        )
        ray_area = ((x[1] - x[0]) / frame.radius) ** 2
        lensed = _APERTURE.sum_lensed_flux(
            brightness(field), frame.convert_from_arcsec(field), ray_area
        )
        lens_light = (
            arrays.footprint.values
            - state.lensed_values
            + rendering.template_amplitudes @ arrays.templates
        )
        return _Draw(rendering, state.rays, sigma, frame, source_map, unlensed, lensed, lens_light)

    def render_draw(task: tuple[Floats, np.random.Generator]) -> list[_Draw]:
        (point, task_rng), [field] = task, trace_field(task[0])
        return [
            render_band(index, arrays, point, field, task_rng)
            for index, arrays in enumerate(arrays_by_band)
        ]

    draws_by_band = list(
        zip(
            *pool.map_tasks(render_draw, zip(points, rng.spawn(len(points)), strict=True)),
            strict=True,
        )
    )
    critical_curves, caustics = find_critical_curves(x, y, *trace_field(points[0]))
    curves = xr.Dataset(
        {
            "critical_curves": (("xy", "vertex"), critical_curves),
            "caustics": (("xy", "vertex"), caustics),
        }
    )
    curves["unseen_share"] = _compute_unmatched_flux_fraction(
        system, vector, points[0], draws_by_band[0]
    )
    if system.lens.galaxy_count > 1 or system.lens.has_clumps:
        pairs = pool.map_tasks(
            lambda point: integrate_critical_curve(x, y, *trace_field(point)), points
        )
        radii, integrals = np.transpose(pairs)
        curves = curves.assign(
            critical_radius=("rendered", radii), critical_integral=("rendered", integrals)
        )
    return curves, list(map(_build_band_maps, system.bands, draws_by_band, strict=True))
