"""All that stands behind one LensedImage: the lens, the light, the noise and the bands."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import graph_replace, vectorize_graph

from pymc_lensing.data.foreground import ForegroundFit
from pymc_lensing.data.imaging import Imaging
from pymc_lensing.data.limits import check_size
from pymc_lensing.models.band import Band, BandArrays, SearchData
from pymc_lensing.models.blob_prior import BlobPrior
from pymc_lensing.models.component import Component, Parameter, declare_prior_scale
from pymc_lensing.models.light.base import Emission, Source
from pymc_lensing.models.light.blobs import BlobSource
from pymc_lensing.models.light.lens_light import LensLight
from pymc_lensing.models.marginal import register_marginal_variable
from pymc_lensing.models.mass.base import Mass
from pymc_lensing.models.noise import ScaledNoise, ShotNoise
from pymc_lensing.models.pixels.grid import SourceGrid
from pymc_lensing.models.pixels.source import PixelSource
from pymc_lensing.tensors import InputArrays, Tensor, create_input, draw_standard_normals


class LensSystem(Component):
    """Lists run over the bands. Construction registers the observed `variable` in the current model."""

    def __init__(
        self,
        name: str,
        lens: Mass,
        source: Source,
        lens_light: LensLight | None,
        data: Mapping[str, Imaging],
        oversample: int,
        offset: Parameter,
        noise_parameters: Mapping[str, Parameter],
    ) -> None:
        super().__init__(name)
        self.lens, self.source, self.lens_light = lens, source, lens_light
        self.declaration_index = len(pm.modelcontext(None).root.observed_RVs)
        self.search_result: Any = None  # set once, by `adapt`
        self.band_names = list(data)
        self.bands = self._build_bands(list(data.values()), oversample, offset)
        for part in lens.parts:
            part.parameters = {key: pt.as_tensor(value) for key, value in part.parameters.items()}
            part.bind(self.bands[0].data, self.bands[0].light_centre)
        self.primary_lens = lens.find_part_with("einstein_radius")
        self.rays = self._trace_bands(is_aligned=isinstance(offset, int | float) and offset == 0)
        counted = [part for part in (*lens.parts, source) if isinstance(part, BlobPrior)]
        self.blob_priors = [part for part in counted if part.max_blobs]

        self.lens_emissions = [Emission()] * len(self.bands)
        if lens_light:
            lens_light.attach(self.bands)
            self.lens_emissions = [lens_light.build_emission(band, None) for band in self.bands]
        source.attach(self.bands)
        source.is_attached = True
        is_linear = lens_light or self.pixel_source or "noise_scale" in noise_parameters
        self.noise_model = (ScaledNoise if is_linear else ShotNoise)(
            name, self.bands, noise_parameters
        )
        self.variable = self._register_variable()

    @property
    def pixel_source(self) -> PixelSource | None:
        return self.source if isinstance(self.source, PixelSource) else None

    @property
    def data(self) -> dict[str, Imaging]:
        """Each band's data as they are fitted, by the user's name for it."""
        return {name: band.data for name, band in zip(self.band_names, self.bands, strict=True)}

    def _build_bands(self, images: list[Imaging], oversample: int, offset: Parameter) -> list[Band]:
        images = [data.aligned_to(images[0]).cropped_to_mask() for data in images]
        for data in images:
            check_size(data, oversample)
        offsets, bands = [None, *self._declare_offsets(images[1:], offset)], []
        members = np.vstack([part.galaxies for part in self.lens.parts])
        for index, data in enumerate(images):
            data = data.with_galaxies(members) if len(members) else data
            standardised, unit = data.standardise(), data.noise_unit
            foreground = search_foreground = None
            if self.lens_light:
                fit = ForegroundFit(standardised, self.lens_light.is_linear)
                data, foreground = fit.apply_to(data, unit)
                standardised, search_foreground = fit.apply_to(standardised, 1.0)
            arrays = BandArrays.build(
                data, oversample, foreground.templates if foreground else None
            )
            band = Band(f"{self.name}::{index}", arrays, index, foreground, offsets[index])
            band.search_data = SearchData(standardised, search_foreground, unit)
            bands.append(band)
        return bands

    def _declare_offsets(self, images: list[Imaging], given: Parameter) -> list[Tensor]:
        """Return the error of each later band's coordinates, by default within half a pixel."""
        if not images:
            return []
        scales = np.array([[data.pixel_scale / 2] * 2 for data in images])

        def declare_default(name: str) -> Tensor:
            return pm.Normal(
                name, 0, declare_prior_scale(f"{name}_unit", scales), shape=scales.shape
            )

        offsets = self.declare("offset", given, declare_default) + np.zeros(scales.shape)
        return [offsets[index] for index in range(len(images))]

    def _trace_bands(self, is_aligned: bool) -> list[Tensor]:
        rays: list[Tensor] = []
        for band in self.bands:
            if rays and is_aligned and band.has_rays_of(self.bands[0]):
                rays.append(rays[0])
            else:
                rays.append(self.lens.trace_rays(band.shift_points(band.tensors["points"])))
        return rays

    def _register_variable(self) -> Tensor:
        """The variable holds the bands' fitted pixels in one array, with zeros elsewhere."""
        height, width = np.max([band.data.image.shape for band in self.bands], axis=0)
        stack, self._flat_indices = np.zeros((len(self.bands), height, width)), []
        for band in self.bands:
            indices = np.ravel_multi_index((band.index, *np.nonzero(band.data.mask)), stack.shape)
            stack.flat[indices] = band.footprint.values
            self._flat_indices.append(create_input(f"{band.full_name}::flat_indices", indices))
        self.observed = create_input(
            f"{self.full_name}::observed", stack if len(stack) > 1 else stack[0]
        )
        value = self.observed.type()
        logp = self.build_count_weights(value)[0]
        [draw] = self.draw_counts([self.draw_image(self.draw_prior_brightnesses())])
        variable = register_marginal_variable(self.name, draw, logp, value, self.observed)
        variable.owner.op.lens_system = self
        return variable

    def select_lensed_values(self, band: Band, observed: Tensor = None) -> Tensor:
        """Return a band's fitted pixels, less the lens light's image."""
        values = (self.observed if observed is None else observed).ravel()[
            self._flat_indices[band.index]
        ]
        lens_image = self.lens_emissions[band.index].image
        return values if lens_image is None else values - lens_image

    def build_log_likelihood(
        self, observed: Tensor = None, source_images: Sequence[Tensor] = ()
    ) -> Tensor:
        """Return it given the counts. `source_images` stand in for the source's emission."""
        observed, terms = self.observed if observed is None else observed, []
        for band, rays, lens_emission in zip(
            self.bands, self.rays, self.lens_emissions, strict=True
        ):
            emission = (
                Emission(source_images[band.index])
                if source_images
                else self.source.build_emission(band, rays)
            )
            values = observed.ravel()[self._flat_indices[band.index]]
            terms.append(
                self.noise_model.build_log_likelihood(band, values, lens_emission + emission)
            )
        return pt.add(*terms)

    def build_count_weights(self, observed: Tensor = None) -> tuple[Tensor, list[Tensor]]:
        """Return the log-likelihood with all counts summed out, and the log weights of each count.

        A count's weights have the later counts summed out, and take the earlier ones as given.
        """
        logp, weights = self.build_log_likelihood(observed), []
        for part in self.blob_priors[::-1]:
            replacements = {part.count: pt.constant(np.arange(part.max_blobs + 1.0))}
            if isinstance(part, BlobSource):
                images = [pt.dvector() for _ in self.bands]
                logp = self.build_log_likelihood(observed, images)
                totals = map(part.build_cumulative_images, self.bands, self.rays, strict=True)
                replacements = dict(zip(images, totals, strict=True))
            weights.append(part.log_count_prior + vectorize_graph(logp, replacements))
            logp = pt.logsumexp(weights[-1])
        return logp, weights[::-1]

    def draw_prior_brightnesses(self) -> list[Callable[[Tensor], Tensor]]:
        return list(map(self.source.draw_prior_brightness, self.bands, self.rays, strict=True))

    def draw_image(self, brightnesses: Sequence[Callable[[Tensor], Tensor]]) -> Tensor:
        """Return noisy images of a source, laid out as the observed variable."""
        images = pt.zeros(self.observed.size)
        for band, lens_emission in zip(self.bands, self.lens_emissions, strict=True):
            pixels = band.blur(brightnesses[band.index](self.rays[band.index]))
            pixels += self.noise_model.build_sigma(band, pixels) * draw_standard_normals(
                pixels.size
            )
            if self.lens_light:
                templates = band.tensors["templates"]
                pixels += (
                    lens_emission.image + draw_standard_normals(templates.shape[0]) @ templates
                )
            images = images[self._flat_indices[band.index]].set(pixels)
        return images.reshape(tuple(self.observed.shape))

    def draw_counts(self, tensors: list[Tensor]) -> list[Tensor]:
        """Return the same tensors, with each count drawn from its prior."""
        drawn = {part.count: part.draw_count() for part in self.blob_priors}
        return list(graph_replace(tensors, drawn, strict=False)) if drawn else tensors

    def get_grids(self, stored: Mapping[str, Any] | None = None) -> Sequence[SourceGrid]:
        """Return a pixelised source's grids: those in a result's `constant_data`, or the model's."""
        if not self.pixel_source:
            return []
        if stored is None and self.search_result:
            return list(self.search_result.grids)
        return [self.pixel_source.restore_grid(band, stored) for band in self.bands]

    def build_inputs(
        self, weighting: str | None = None, uses_psf_core: bool = False
    ) -> InputArrays:
        """Return the graph's inputs for a pixelised source under a prior and a PSF."""
        inputs: dict[str, Any] = {}
        for band, grid in zip(self.bands, self.get_grids(), strict=False):
            assert self.pixel_source
            inputs |= self.pixel_source.build_inputs(band, grid, weighting, uses_psf_core)
        return inputs

    def estimate_cost(self, uses_psf_core: bool = False) -> float:
        """Return roughly the microseconds that the likelihood takes, which samplers budget by."""
        grids, cost, ray_counts = self.get_grids(), 0.0, {}
        for band, rays in zip(self.bands, self.rays, strict=True):
            arrays = band.psf_core_arrays if uses_psf_core and grids else band.arrays
            cost += self.source.estimate_cost(arrays, grids[band.index] if grids else None)
            ray_counts[rays] = arrays.footprint.rays.shape[1]  # bands may share their rays
        profile_count = self.lens.galaxy_count + 3 * sum(
            bool(part.max_blob_counts) for part in self.lens.parts
        )
        return float(cost + 0.002 * profile_count * sum(ray_counts.values()))
