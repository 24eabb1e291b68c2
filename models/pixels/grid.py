"""A band's mesh with all that is fitted to the data along with it, and the options that shape it."""

from dataclasses import dataclass, replace
from functools import lru_cache

from pymc_lensing.data.records import Record
from pymc_lensing.data.validation import Floats
from pymc_lensing.models.band import Band, BandArrays
from pymc_lensing.models.pixels.mesh import Mesh, Smoothness

_BRIGHTNESS_PRIOR_FLOOR = 0.007  # of its peak


@dataclass(frozen=True)
class MeshOptions:
    """The user's choices for a pixelised source."""

    mesh: str = "adaptive"
    nodes: int | None = None
    order: int = 1
    weighting: str = "brightness"

    def build_smoothness(
        self, mesh: Mesh, brightness_prior: Floats, weighting: str | None = None
    ) -> Smoothness:
        """Return the prior under `weighting`, by default the user's."""
        if (weighting or self.weighting) == "uniform":
            return mesh.build_smoothness(self.order)
        return mesh.build_smoothness(self.order, brightness_prior, _BRIGHTNESS_PRIOR_FLOOR)


@dataclass(frozen=True)
class MeshScan(Record):
    """The evidence that chose a mesh, by candidate and regularisation weight."""

    candidates: list[Mesh]
    weights: Floats
    log_evidence_ratios: Floats


@dataclass(frozen=True, eq=False)
class SourceGrid(Record):
    mesh: Mesh
    frame_weights: Floats
    brightness_prior: Floats  # at the nodes; smoothness is relaxed where it is bright
    psf_wing_light: Floats  # what the PSF's wings scatter, as a pilot fit has it
    prior_includes_peaks: bool = False  # of the pilot source, as well as its outline
    scan: MeshScan | None = None

    def scale_flux(self, factor: float) -> SourceGrid:
        return replace(
            self,
            brightness_prior=factor * self.brightness_prior,
            psf_wing_light=factor * self.psf_wing_light,
        )

    def build_arrays(self, band: Band, uses_psf_core: bool = False) -> BandArrays:
        if not uses_psf_core:
            return band.arrays.replace_frame(self.frame_weights)
        return replace(
            band.psf_core_arrays,
            frame_weights=self.frame_weights,
            psf_wing_light=self.psf_wing_light,
        )


@lru_cache(maxsize=16)
def get_smoothness(grid: SourceGrid, options: MeshOptions) -> Smoothness:
    """Return a grid's prior under the user's weighting, which every rendered draw needs."""
    return options.build_smoothness(grid.mesh, grid.brightness_prior)
