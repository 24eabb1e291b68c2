"""One band: its arrays, and the graph inputs that stand for them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from pymc_lensing import ops
from pymc_lensing.data.binning import Binning
from pymc_lensing.data.footprint import Footprint
from pymc_lensing.data.foreground import ForegroundModel
from pymc_lensing.data.imaging import Imaging
from pymc_lensing.data.validation import Floats
from pymc_lensing.models.component import Component
from pymc_lensing.tensors import InputArrays, Tensor, create_input


def solve_templates(
    templates: Any, template_power: Any, residual: Any, sigma: Any, noise_scale: Any = 1.0
) -> tuple[Any, Any]:
    """Return the posterior mean and variance of orthogonal templates' amplitudes.

    It takes arrays or tensors. `template_power` is each template's squared signal to noise.
    """
    variance = 1 / (1 + template_power / noise_scale**2)
    return variance * (templates @ (residual / (noise_scale * sigma) ** 2)), variance


@dataclass(frozen=True, eq=False)
class BandArrays:
    """A band's data on one footprint, in the units of `data`. Vectors run over the fitted pixels."""

    footprint: Footprint
    templates: Floats
    brightness: float  # the unit of priors on light
    frame_weights: Floats  # they sum to 1, and set the centre and size of the source's frame
    psf_wing_light: Floats  # light that is taken as known, where the PSF is only its core

    @classmethod
    def build(cls, data: Imaging, oversample: int, templates: Floats | None = None) -> Self:
        zeros = np.zeros(data.mask.sum())
        templates = np.zeros((0, len(zeros))) if templates is None else templates
        return cls(
            Footprint(data, oversample), templates, data.brightness, data.arcs()[data.mask], zeros
        )

    @property
    def data(self) -> Imaging:
        return self.footprint.data

    @cached_property
    def lensed_values(self) -> Floats:
        return np.asarray(self.footprint.values - self.data.foreground[self.data.mask])

    @cached_property
    def ray_weights(self) -> Floats:
        return self.footprint.share_among_rays(self.frame_weights)

    @cached_property
    def template_power(self) -> Floats:
        return np.asarray(((self.templates / self.footprint.sigma) ** 2).sum(axis=1))

    @property
    def softening_radius(self) -> float:
        return 0.5 * self.data.pixel_scale / self.footprint.oversample

    def build_coarse(self, max_pixel_count: int, peak_snr: float = np.inf) -> BandArrays:
        templates = Binning(self.data.mask, max_pixel_count).average_rows(self.templates)
        return self.build(self.data.coarsened(max_pixel_count, peak_snr), 2, templates)

    def replace_frame(self, frame_weights: Floats) -> Self:
        return replace(self, frame_weights=frame_weights)

    def solve_templates(self, residual: Floats, noise_scale: float = 1.0) -> tuple[Floats, Floats]:
        sigma = self.footprint.sigma
        return solve_templates(self.templates, self.template_power, residual, sigma, noise_scale)

    def subtract_templates(self, pixels: Floats) -> Floats:
        return np.asarray(pixels - self.solve_templates(pixels)[0] @ self.templates)


class InputGroup(Component):
    """Named graph inputs. Other values are bound to a compiled density, and never written here."""

    def __init__(self, name: str, arrays: dict[str, Any]) -> None:
        super().__init__(name)
        self.tensors = {
            key: create_input(f"{self.full_name}::{key}", value) for key, value in arrays.items()
        }

    def get_tensors(self, *keys: str) -> list[Tensor]:
        return [self.tensors[key] for key in keys]

    def name_inputs(self, arrays: dict[str, Any]) -> InputArrays:
        return {self.tensors[key].name: np.asarray(value) for key, value in arrays.items()}


def _list_inputs(arrays: BandArrays) -> dict[str, Any]:
    footprint = arrays.footprint
    return {
        "points": footprint.rays,
        "lensed_values": arrays.lensed_values,
        "psf_wing_light": arrays.psf_wing_light,
        "ray_weights": arrays.ray_weights,
        "sigma": footprint.sigma,
        "ray_indices": footprint.ray_indices,
        "pixels": footprint.pixels,
        "tiles": footprint.tiles,
        "psf": arrays.data.psf,
        "per_pixel": footprint.per_pixel,
        "templates": arrays.templates,
        "template_power": arrays.template_power,
        "softening_radius": arrays.softening_radius,
        "brightness": arrays.brightness,
    }


@dataclass(frozen=True)
class SearchData:
    """A band's standardised data, which do not depend on the user's flux unit."""

    data: Imaging
    foreground: ForegroundModel | None
    unit: float  # converts them to the user's


class Band(InputGroup):
    """A band in a graph. `offset` is added to its x and y."""

    search_data: SearchData

    def __init__(
        self,
        name: str,
        arrays: BandArrays,
        index: int = 0,
        foreground: ForegroundModel | None = None,
        offset: Tensor = None,
    ) -> None:
        super().__init__(name, _list_inputs(arrays))
        self.arrays, self.index, self.foreground, self.offset = arrays, index, foreground, offset
        self.footprint, self.data = arrays.footprint, arrays.data

    @cached_property
    def psf_core_arrays(self) -> BandArrays:
        """The arrays with only the PSF's core, which is far quicker to invert."""
        return BandArrays.build(
            self.data.without_wings(), self.footprint.oversample, self.arrays.templates
        )

    @property
    def light_centre(self) -> Floats | None:
        """x and y of the lens galaxy, if it is seen."""
        shape = self.foreground.primary_shape if self.foreground else None
        return None if shape is None else shape[:2]

    def build_search_band(self) -> Band:
        data, foreground = self.search_data.data, self.search_data.foreground
        templates = foreground.templates if foreground else None
        arrays = BandArrays.build(data, self.footprint.oversample, templates)
        return Band(self.name, arrays, self.index, foreground)

    def build_inputs(self, arrays: BandArrays) -> InputArrays:
        return self.name_inputs(_list_inputs(arrays))

    def shift_points(self, points: Tensor) -> Tensor:
        return points if self.offset is None else points + self.offset[:, None]

    def has_rays_of(self, other: Band) -> bool:
        pairs = (self.footprint.rays, other.footprint.rays), (self.data.psf, other.data.psf)
        return all(np.array_equal(*pair) for pair in pairs)

    def blur(self, brightness: Tensor) -> Tensor:
        return ops.blur(brightness, *self.get_tensors("ray_indices", "pixels", "psf", "per_pixel"))


def find_clearest_band(bands: list[Band]) -> Band:
    return max(bands, key=lambda band: band.data.significance().max())
