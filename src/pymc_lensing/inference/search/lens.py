"""Finding the lens with no starting guess, and fitting a pixelised source's mesh to it.

The search fits a coarse pixelised source to binned data, whatever the model's own source. It runs
first for a pilot lens, a power law with shear, whose result depends on the data alone. Every lens
family then starts from that and takes the same mesh, so that meshes add no noise to a comparison.
A group is too unlike the pilot, and searches for itself.
"""

from dataclasses import dataclass

import numpy as np
import pymc as pm

from pymc_lensing.data.digest import compute_digest
from pymc_lensing.data.records import Record
from pymc_lensing.data.validation import Flags, Floats
from pymc_lensing.inference.joint_density import BlobLayout
from pymc_lensing.inference.search import thresholds
from pymc_lensing.inference.search.clumps import add_clumps
from pymc_lensing.inference.search.grids import build_grid, refit_brightness_prior
from pymc_lensing.inference.search.initial_points import find_light_targets
from pymc_lensing.inference.search.modes import SearchLog, describe_cut, find_modes
from pymc_lensing.inference.search.peaks import add_peak_matches
from pymc_lensing.inference.search.surrogate import SurrogateModel
from pymc_lensing.models.band import Band, find_clearest_band
from pymc_lensing.models.lens_system import LensSystem
from pymc_lensing.models.mass.base import Mass
from pymc_lensing.models.mass.ellipsoids import PowerLaw
from pymc_lensing.models.mass.external_fields import Shear
from pymc_lensing.models.pixels.grid import MeshOptions, SourceGrid
from pymc_lensing.sampling.optimisation import Mode, deduplicate_modes
from pymc_lensing.sampling.thread_pool import ThreadPool

_MAX_CACHED_PILOT_COUNT = 4


@dataclass(frozen=True)
class PilotLens:
    targets: list[Floats]  # one for each of its modes
    log_evidence_ratio: float
    grids: list[SourceGrid]
    log: SearchLog


@dataclass(frozen=True)
class SearchResult(Record):
    input_names: list[str]  # of the value variables and counts that the modes span
    modes: list[Mode]
    is_informed: Flags  # the elements that move these rays; others may belong to another lens
    grids: list[SourceGrid]
    log: SearchLog


pilot_cache: dict[str, PilotLens] = {}  # by the digest of their data, oldest first


def _find_pilot_lens(
    bands: list[Band], band: Band, options: MeshOptions | None, pool: ThreadPool
) -> PilotLens:
    arrays = [list(other.build_inputs(other.arrays).values()) for other in bands]
    key = compute_digest(arrays, band.data.centre, band.data.positions, band.light_centre, options)
    if key not in pilot_cache:
        with pm.Model(model=None) as model:
            lens = PowerLaw("lens") + Shear("shear")
            lens.parts[0].bind(bands[0].data, bands[0].light_centre)
        surrogate = SurrogateModel(model, lens, band, pool)
        modes, log = find_modes(
            surrogate, thresholds.PILOT_START_COUNT, find_light_targets(surrogate)
        )
        grids = (
            [build_grid(surrogate, options, modes[0], other) for other in bands] if options else []
        )
        targets = [surrogate.compute_source_plane_offsets(mode.point) for mode in modes]
        if len(pilot_cache) >= _MAX_CACHED_PILOT_COUNT:
            del pilot_cache[next(iter(pilot_cache))]
        pilot_cache[key] = PilotLens(
            targets, surrogate.compute_log_evidence_ratio(modes[0]), grids, log
        )
    return pilot_cache[key]


def _find_modes_near_pilot(
    surrogate: SurrogateModel, pilot: PilotLens
) -> tuple[list[Mode], SearchLog]:
    """A mode far from the pilot's wins only if it beats the pilot.

    A family too stiff for the data can do as well with images that fall outside the mask.
    """
    modes, log = find_modes(surrogate, thresholds.GUIDED_START_COUNT, pilot.targets, np.inf)
    offsets = np.array([surrogate.compute_source_plane_offsets(mode.point) for mode in modes])
    nearest = np.argmin(((offsets - pilot.targets[0]) ** 2).sum(axis=(1, 2)))
    is_far = ((offsets[nearest] - offsets[0]) ** 2).sum() > (pilot.targets[0] ** 2).sum()
    retained = deduplicate_modes(modes, thresholds.MAX_FINAL_DEFICIT)
    if is_far and surrogate.compute_log_evidence_ratio(modes[0]) < pilot.log_evidence_ratio:
        retained = [modes[nearest]]
    return retained, [*pilot.log, *log, describe_cut("against the pilot lens", modes, retained)]


def _build_grids(
    bands: list[Band],
    options: MeshOptions,
    surrogate: SurrogateModel,
    mode: Mode,
    pilot: PilotLens | None,
) -> tuple[Mode, list[SourceGrid]]:
    """Return the mode refined on its band's grid, and each band's grid."""
    ratio = surrogate.compute_log_evidence_ratio(mode)
    if (
        pilot
        and ratio < thresholds.OWN_GRID_FACTOR * pilot.log_evidence_ratio + thresholds.OWN_GRID_NATS
    ):
        grids = list(pilot.grids)
    else:
        grids = [build_grid(surrogate, options, mode, band) for band in bands]
    for band in bands:
        refined, grids[band.index] = refit_brightness_prior(
            surrogate, options, mode, band, grids[band.index]
        )
        mode = refined if band is surrogate.band else mode
    return mode, grids


def search_lens(model: pm.Model, system: LensSystem, pool: ThreadPool) -> SearchResult:
    """Find a system's lens, and its grids. The result does not depend on any seed."""
    bands = [band.build_search_band() for band in system.bands]
    lens, band = system.lens, find_clearest_band(bands)
    options = system.pixel_source.options if system.pixel_source else None
    pilot = None if len(band.data.galaxies) > 1 else _find_pilot_lens(bands, band, options, pool)
    resembles_pilot = pilot and lens.galaxy_count == 1 and not lens.has_clumps
    surrogate = SurrogateModel(model, lens, band, pool, 250 if resembles_pilot else 1000)
    vector = surrogate.vector
    if pilot:
        modes, log = _find_modes_near_pilot(surrogate, pilot)
    else:
        modes, log = find_modes(
            surrogate, thresholds.GROUP_START_COUNT, find_light_targets(surrogate)
        )
    if lens.galaxy_count > 1:
        rivals = add_peak_matches(
            surrogate, modes, [band, *(other for other in bands if other is not band)]
        )
        modes = deduplicate_modes(rivals, thresholds.MAX_FINAL_DEFICIT)
        log.append(describe_cut("with matched peaks", rivals, modes))
    layouts = [
        BlobLayout.build(vector, part) for part in system.blob_priors if isinstance(part, Mass)
    ]
    for layout in layouts:
        modes = [add_clumps(surrogate, layout, modes[0])]
    grids: list[SourceGrid] = []
    if options:
        modes[0], grids = _build_grids(bands, options, surrogate, modes[0], pilot)
        grids = [grids[band.index].scale_flux(band.search_data.unit) for band in system.bands]

    best, arrays = modes[0].point, surrogate.coarse_arrays
    rays, displaced = (
        surrogate.trace_rays(best, arrays),
        best + 1e-3 * np.diag(vector.prior_width)[:-1],
    )
    is_informed = np.array(
        [(surrogate.trace_rays(point, arrays) != rays).any() for point in displaced], bool
    )
    is_informed[[layout.count_index for layout in layouts]] = True
    modes = [Mode(mode.point[:-1], mode.covariance[:-1, :-1]) for mode in modes]
    return SearchResult(
        [value.name for value in vector.inputs[:-1]], modes, is_informed, grids, log
    )
