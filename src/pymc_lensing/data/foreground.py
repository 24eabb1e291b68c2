"""The first fit of the light that is not lensed, in the form that a likelihood takes."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pymc_lensing.data.galaxy import estimate_fractional_noise, fit_galaxy
from pymc_lensing.data.gaussians import Galaxy
from pymc_lensing.data.imaging import Imaging
from pymc_lensing.data.validation import Floats

_MIN_TEMPLATE_POWER = 0.3  # squared signal to noise; a weaker template cannot be seen


class ForegroundModel(NamedTuple):
    galaxy: Galaxy
    primary_shape: Floats | None  # x, y, e1 and e2 of the lens's light, if it is seen
    other_light: Floats  # the sky and a group's other members, on the fitted pixels
    templates: Floats  # rows of departures, orthogonal under the noise, with unit normal amplitudes


class ForegroundFit:
    """The galaxies' light and patchiness, fitted to the standardised data.

    includes_primary: whether the templates cover the primary, or only other members and the sky.
    """

    def __init__(self, standardised: Imaging, includes_primary: bool) -> None:
        wide = standardised.widened()
        self._fit, is_fitted = fit_galaxy(wide), standardised.mask[wide.mask]
        self._noise_fraction = estimate_fractional_noise(standardised, self._fit.image)
        rows = [block[:, is_fitted].toarray() for block in self._fit.other_departures]
        if includes_primary:
            rows.insert(0, self._fit.own_departures[:, is_fitted])
        self._departures = np.vstack(rows)
        self._other_light = self._fit.galaxy.sky + self._fit.others[is_fitted]

    def apply_to(self, data: Imaging, unit: float) -> tuple[Imaging, ForegroundModel]:
        """Return `data` with that light, and its model. `unit` converts the fit to their units."""
        galaxy, shape, image = self._fit.galaxy, None, unit * self._fit.image
        galaxy = replace(galaxy, amplitudes=unit * galaxy.amplitudes, sky=unit * galaxy.sky)
        if self._fit.is_seen:
            ellipticity = galaxy.basis.inner / 4 + galaxy.basis.outer * 3 / 4
            shape = np.append(galaxy.centre, [ellipticity.real, ellipticity.imag])
        if fraction := self._noise_fraction:
            note = f"The galaxy is patchy, so {fraction:.0%} of its light was added to the noise."
            data = data.with_added_noise(fraction * image).noted(note)

        sigma = data.noise[data.mask]
        whitened = unit * self._departures / sigma
        powers, mixtures = np.linalg.eigh(whitened @ whitened.T)
        templates = mixtures[:, powers > _MIN_TEMPLATE_POWER].T @ whitened * sigma
        model = ForegroundModel(galaxy, shape, unit * self._other_light, templates)
        return data.with_foreground(image), model
