"""Light is emitted. The noise model turns an emission into a likelihood."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pymc_lensing.data.validation import Floats
from pymc_lensing.models.band import Band, BandArrays
from pymc_lensing.models.component import Component
from pymc_lensing.models.pixels.grid import SourceGrid
from pymc_lensing.models.pixels.inversion import MeshTerm
from pymc_lensing.tensors import Tensor


class Emission(NamedTuple):
    """The light on one band's fitted pixels. Emissions add with `+`."""

    image: Tensor = None  # depends on sampled parameters
    mesh_terms: tuple[MeshTerm, ...] = ()  # marginalised under their smoothness priors
    has_templates: bool = False  # the band's, whose amplitudes are marginalised under unit normals

    def __add__(self, other: Emission) -> Emission:  # type: ignore[override]
        images = [image for image in (self.image, other.image) if image is not None]
        return Emission(
            sum(images[1:], images[0]) if images else None,
            self.mesh_terms + other.mesh_terms,
            self.has_templates or other.has_templates,
        )


class BandState(NamedTuple):
    """One band at one posterior draw."""

    rays: Floats
    lensed_values: Floats  # the data less the lens light's image
    source_parameters: Floats
    noise_scale: float


@dataclass(frozen=True)
class Rendering:
    """One band of one posterior draw, with what was marginalised drawn given the data."""

    brightness: Callable[[Floats], Floats]  # at source-plane positions of shape (2, n)
    image: Floats  # the lensed source, on the fitted pixels
    template_amplitudes: Floats
    rim_brightness: Floats = field(default_factory=lambda: np.zeros(0))  # beside a mesh's edge
    parts: Sequence[Callable[[Floats], Floats]] = ()  # the brightness of each blob


class Light(Component, ABC):
    @abstractmethod
    def attach(self, bands: Sequence[Band]) -> None:
        """Declare the parameters that depend on the bands."""

    @abstractmethod
    def build_emission(self, band: Band, rays: Tensor) -> Emission:
        """Return the light on a band, whose rays land at `rays` in the source plane."""


class Source(Light):
    """Light behind the lens."""

    is_attached = False

    @abstractmethod
    def estimate_cost(self, arrays: BandArrays, grid: SourceGrid | None) -> float:
        """Return roughly the microseconds that one band's likelihood takes."""

    @abstractmethod
    def draw_prior_brightness(self, band: Band, rays: Tensor) -> Callable[[Tensor], Tensor]:
        """Return the brightness as a function of position, drawing afresh what is marginalised."""

    @abstractmethod
    def get_render_parameters(self, band: Band) -> Tensor:
        """Return the tensor whose value `render` takes as `source_parameters`."""

    @abstractmethod
    def render(
        self,
        arrays: BandArrays,
        grid: SourceGrid | None,
        state: BandState,
        rng: np.random.Generator,
    ) -> Rendering: ...
