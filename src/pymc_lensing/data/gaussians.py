"""A galaxy's light as concentric Gaussians, and the ways that a real one departs from them."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage, signal

from pymc_lensing.data.imaging import Imaging
from pymc_lensing.data.validation import Floats

# For each angular order, as a fraction of the galaxy's brightness at that radius.
_DEPARTURES = {0: 0.5, 1: 0.05, 2: 0.15, 3: 0.015, 4: 0.04}
_FINE, _FINE_REACH = 7, 4  # samples along a pixel's side, within this many pixels of the centre


class ImageRenderer:
    """Draws functions of position on a band's fitted pixels, blurred by its PSF."""

    def __init__(self, data: Imaging, psf: Floats) -> None:
        self.data, self._margin = data, np.array(psf.shape) // 2
        box = ndimage.find_objects(data.mask.astype(int))[0]
        self._mask = data.mask[box]
        rows, columns = np.meshgrid(
            *(np.arange(s.start - m, s.stop + m) for s, m in zip(box, self._margin, strict=True)),
            indexing="ij",
        )
        self.positions, self._psf = data.to_arcsec(columns, rows), psf

    def draw(self, functions: Basis, centre: Floats) -> Floats:
        """A row for each function, sampled finely near the centre, where the narrow ones peak."""
        offsets = self.positions - centre[:, None, None]
        sharp = functions(*offsets)
        near = np.hypot(*offsets) < _FINE_REACH * self.data.pixel_scale
        fine = offsets[:, near, None] + self.data.compute_subpixel_offsets(_FINE)[:, None]
        sharp[:, near] = functions(*fine).mean(axis=2)
        blurred = signal.fftconvolve(sharp, self._psf[None], "valid", axes=(1, 2))
        return np.asarray(blurred[:, self._mask])


@dataclass(frozen=True)
class Basis:
    """Concentric Gaussians whose ellipticity runs from `inner` to `outer` with their width."""

    widths: Floats
    inner: complex
    outer: complex

    def scaled(self, x: Floats, y: Floats) -> Floats:
        """Each Gaussian's position as a complex number whose modulus is in its own widths."""
        shape = (-1,) + (1,) * x.ndim
        e = np.linspace(self.inner, self.outer, len(self.widths)).reshape(shape)
        z = x + 1j * y
        return np.asarray(
            (z - e * z.conj()) / (np.sqrt(1 - abs(e) ** 2) * self.widths.reshape(shape))
        )

    def __call__(self, x: Floats, y: Floats) -> Floats:
        w = self.scaled(x, y)
        return np.exp(-(w.real**2 + w.imag**2) / 2)


@dataclass(frozen=True)
class _Harmonics(Basis):
    """Each Gaussian times the real and the imaginary part of w^order, with a peak of 1."""

    order: int

    def __call__(self, x: Floats, y: Floats) -> Floats:
        gaussians = super().__call__(x, y)
        if not self.order:
            return gaussians
        shape = (self.scaled(x, y) * np.sqrt(np.e / self.order)) ** self.order * gaussians
        return np.vstack([shape.real, shape.imag])


@dataclass(frozen=True)
class Galaxy:
    centre: Floats
    basis: Basis
    amplitudes: Floats  # the Gaussians' peaks
    sky: float

    def profile(self, radii: Floats) -> Floats:
        return np.asarray(
            np.exp(-((radii[:, None] / self.basis.widths) ** 2) / 2) @ self.amplitudes
        )

    def image(self, renderer: ImageRenderer) -> Floats:
        """Without the sky."""
        return np.asarray(self.amplitudes @ renderer.draw(self.basis, self.centre))

    def build_perturbation_templates(self, renderer: ImageRenderer, orders: int = 5) -> Floats:
        """The ways that a galaxy differs from this one, each at its likely size."""
        basis, rows = self.basis, []
        for order, fraction in list(_DEPARTURES.items())[:orders]:
            shapes = renderer.draw(
                _Harmonics(basis.widths, basis.inner, basis.outer, order), self.centre
            )
            sizes = fraction * self.profile(basis.widths * np.sqrt(order + 1))
            rows.append(shapes * np.resize(sizes, len(shapes))[:, None])
        return np.vstack(rows)
