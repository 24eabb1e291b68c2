"""Initial points of the whole model: the search's lens, with light where the residuals are brightest."""

import numpy as np
import pytensor.tensor as pt

from pymc_lensing.data.validation import Floats, Ints
from pymc_lensing.inference.blobs.greedy_fit import GreedyBlobFit
from pymc_lensing.inference.joint_density import JointDensity
from pymc_lensing.inference.search.residual_peaks import (
    ParameterTarget,
    ResidualPeakFinder,
    move_to_targets,
)
from pymc_lensing.models.copying import get_lens_systems
from pymc_lensing.models.lens_system import LensSystem
from pymc_lensing.models.light.lens_light import SersicLight
from pymc_lensing.models.light.sersic import Sersic, SersicSum
from pymc_lensing.sampling.density import Density
from pymc_lensing.sampling.optimisation import Mode, create_initial_modes, maximise_density


def _list_lens_light_targets(system: LensSystem, light: SersicLight) -> list[ParameterTarget]:
    """Share the first fit's light among the profiles, from the inside out."""
    galaxies = [band.foreground.galaxy for band in system.bands if band.foreground]
    basis, (x, y), part_count = galaxies[0].basis, galaxies[0].centre, len(light.parts)
    shape, enclosed = (
        (basis.inner + basis.outer) / 2,
        np.cumsum(galaxies[0].amplitudes * basis.widths**2) + 1e-300,
    )
    targets = []
    for index, part in enumerate(light.parts):
        parameters, intensities = part.parameters, pt.atleast_1d(part.parameters["intensity"])
        radius = 1.2 * np.interp((index + 0.5) / part_count, enclosed / enclosed[-1], basis.widths)
        for band_index, galaxy in enumerate(
            galaxies if parameters["intensity"].ndim else galaxies[:1]
        ):
            level = galaxy.profile(np.array([radius]))[0] / part_count
            targets.append(ParameterTarget(pt.log(intensities[band_index]), np.log(level + 1e-300)))
        targets += [
            ParameterTarget(pt.log(parameters["effective_radius"]), np.log(radius)),
            ParameterTarget(pt.log(parameters["index"]), np.log(3 / part_count)),
            ParameterTarget(parameters["e1"], shape.real, tolerance=1 / 3),
            ParameterTarget(parameters["e2"], shape.imag, tolerance=1 / 3),
            ParameterTarget(parameters["x"], x, tolerance=basis.widths[0]),
            ParameterTarget(parameters["y"], y, tolerance=basis.widths[0]),
        ]
    return targets


def _initialise_profiles(
    density: Density, system: LensSystem, source: SersicSum, start: Mode
) -> Mode:
    """Add a source's Sersic profiles one by one, optimising after each."""
    vector, finder, point = density.vector, ResidualPeakFinder(density.vector, system), start.point

    def find_indices(part: Sersic) -> Ints:
        return vector.find_ancestor_indices(list(part.parameters.values()))

    negligible = float(np.log(finder.band.footprint.sigma.min() / 100))
    for row, part in enumerate(source.parts[1:], 1):
        free_indices = vector.find_ancestor_indices([part.parameters["intensity"]])
        point = move_to_targets(
            vector, point, [ParameterTarget(finder.table[row, 0], negligible)], free_indices
        )
    for row, part in enumerate(source.parts):
        is_free = np.ones(vector.size, bool)
        is_free[[index for later in source.parts[row + 1 :] for index in find_indices(later)]] = (
            False
        )
        covariance = start.covariance * np.outer(is_free, is_free)
        starts = [
            Mode(trial, covariance)
            for trial in finder.propose_points(point, row, find_indices(part))
        ]
        best = maximise_density(density, starts, 60 + 8 * int(is_free.sum()), 0.01)[0]
        point = best.point
    return best


def initialise_light(density: Density, system: LensSystem, start: Mode) -> Mode:
    """Give a start for the lens its Sersic lens light and source, where it has them."""
    if isinstance(system.lens_light, SersicLight):
        targets = _list_lens_light_targets(system, system.lens_light)
        free_indices = density.vector.find_ancestor_indices([target.tensor for target in targets])
        start = Mode(
            move_to_targets(density.vector, start.point, targets, free_indices), start.covariance
        )
    if isinstance(system.source, SersicSum):
        return _initialise_profiles(density, system, system.source, start)
    return start


def build_initial_modes(joint: JointDensity, density: Density) -> list[Mode]:
    """Return the search's modes, with the light added and the other variables at their prior medians."""
    vector, systems, modes = joint.vector, get_lens_systems(joint.vector.model), []
    inputs, results = (
        {value.name: value for value in vector.inputs},
        [system.search_result for system in systems],
    )
    for rank in range(1 if joint.blob_layouts else max(len(result.modes) for result in results)):
        point: Floats = vector.prior_median.copy()
        [mode] = create_initial_modes(point[None], 0.1 * vector.prior_width)
        for result in results:
            lens, is_informed = result.modes[min(rank, len(result.modes) - 1)], result.is_informed
            indices = vector.get_input_indices([inputs[name] for name in result.input_names])[
                is_informed
            ]
            mode.point[indices] = lens.point[is_informed]
            mode.covariance[indices, :] = mode.covariance[:, indices] = 0
            mode.covariance[np.ix_(indices, indices)] = lens.covariance[
                np.ix_(is_informed, is_informed)
            ]
        if any(mode.point[layout.count_index] for layout in joint.blob_layouts):
            mode = Mode(
                GreedyBlobFit(joint, density).fit_hyperparameters([mode.point])[0], mode.covariance
            )
        for system in systems:
            mode = initialise_light(density, system, mode)
        modes.append(mode)
    return modes
