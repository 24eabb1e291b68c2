"""Likelihoods of an emission. By default a fit may raise the given noise, and never lowers it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_lensing import ops
from pymc_lensing.models.band import Band, solve_templates
from pymc_lensing.models.component import Component, Parameter, declare_prior_scale
from pymc_lensing.models.distributions import declare_log_uniform
from pymc_lensing.models.light.base import Emission
from pymc_lensing.tensors import Tensor


class NoiseModel(Component, ABC):
    keys: ClassVar[tuple[str, ...]]
    has_floor = True  # the noise cannot fall below the band's sigma

    def __init__(self, name: str, given: Mapping[str, Parameter]) -> None:
        super().__init__(name)
        if unknown := given.keys() - self.keys:
            raise ValueError(
                f"this model's noise takes {' and '.join(self.keys)}, not {unknown.pop()}"
            )

    def get_scale(self, band: Band) -> Tensor:
        """Return the factor on the band's sigma under which linear light is marginalised."""
        return pt.ones(())

    @abstractmethod
    def build_sigma(self, band: Band, image: Tensor) -> Tensor:
        """Return each pixel's standard deviation, given the noise-free `image`."""

    @abstractmethod
    def build_log_likelihood(self, band: Band, data: Tensor, emission: Emission) -> Tensor: ...


class ScaledNoise(NoiseModel):
    """One factor for each band. Its variance leaves the model out, as linear light requires."""

    keys = ("noise_scale",)

    def __init__(self, name: str, bands: Sequence[Band], given: Mapping[str, Parameter]) -> None:
        super().__init__(name, given)
        self.scales = self.declare_per_band(
            "noise_scale", given.get("noise_scale"), len(bands),
            lambda name, shape: pm.Pareto(name, 3, 1, shape=shape),
        )  # fmt: skip

    def get_scale(self, band: Band) -> Tensor:
        return self.scales[band.index]

    def build_sigma(self, band: Band, image: Tensor) -> Tensor:
        return self.get_scale(band) * band.tensors["sigma"]

    def build_log_likelihood(self, band: Band, data: Tensor, emission: Emission) -> Tensor:
        residual = data if emission.image is None else data - emission.image
        if emission.mesh_terms:
            [mesh_term] = emission.mesh_terms
            return mesh_term.build_log_evidence(band, residual, self.get_scale(band))
        total = pm.logp(pm.Normal.dist(0, self.build_sigma(band, None)), residual).sum()
        if emission.has_templates:
            templates, power, sigma = band.get_tensors("templates", "template_power", "sigma")
            mean, variance = solve_templates(
                templates, power, residual, sigma, self.get_scale(band)
            )
            total += (mean**2 / variance + pt.log(variance)).sum() / 2
        return pt.switch(pt.isnan(total), -np.inf, total)


class ShotNoise(NoiseModel):
    """sigma^2 = map^2 + base^2 + tau^2 model (Brewer et al. 2011, equation 8)."""

    keys = ("noise_base", "noise_tau")

    def __init__(self, name: str, bands: Sequence[Band], given: Mapping[str, Parameter]) -> None:
        super().__init__(name, given)
        # The sky's noise is the map, unless the user gives a base in its place.
        self._uses_map = [band.data.noise_is_given or "noise_base" not in given for band in bands]
        self.has_floor = all(self._uses_map)
        sigmas = np.array([np.median(band.footprint.sigma) for band in bands])
        brightnesses = np.array([band.arrays.brightness for band in bands])

        def declare_term(key: str, units: Tensor) -> list[Tensor]:
            def declare_default(name: str, shape: tuple[int, ...]) -> Tensor:
                unit = declare_prior_scale(f"{name}_unit", units.reshape(shape))
                return declare_log_uniform(name, 1e-3, 1e3, unit, shape=shape)

            return self.declare_per_band(
                key, given.get(key), len(bands), declare_default, closed=True
            )

        self.bases = declare_term("noise_base", sigmas)
        self.taus = declare_term("noise_tau", sigmas / np.sqrt(brightnesses))

    def _get_map(self, band: Band) -> Tensor:
        return (
            band.tensors["sigma"]
            if self._uses_map[band.index]
            else pt.zeros_like(band.tensors["sigma"])
        )

    def build_sigma(self, band: Band, image: Tensor) -> Tensor:
        shot_variance = self.taus[band.index] ** 2 * pt.maximum(image, 0)
        return pt.sqrt(self._get_map(band) ** 2 + self.bases[band.index] ** 2 + shot_variance)

    def build_log_likelihood(self, band: Band, data: Tensor, emission: Emission) -> Tensor:
        if emission.mesh_terms or emission.has_templates:
            raise ValueError("linear light cannot be marginalised under noise that depends on it")
        base, tau = self.bases[band.index], self.taus[band.index]
        return ops.noise_density(emission.image, data, base, tau, self._get_map(band))
