"""The likelihood: a lens and a source, bound to one image or several bands."""

from collections.abc import Mapping

from pymc_lensing.data.imaging import Imaging
from pymc_lensing.models.component import Parameter
from pymc_lensing.models.lens_system import LensSystem
from pymc_lensing.models.light.base import Source
from pymc_lensing.models.light.lens_light import LensLight, SersicLight
from pymc_lensing.models.light.sersic import SersicSum
from pymc_lensing.models.mass.base import Mass
from pymc_lensing.tensors import Tensor


def LensedImage(
    name: str,
    lens: Mass,
    source: Source,
    observed: Imaging | Mapping[str, Imaging],
    lens_light: LensLight | SersicSum | None = None,
    oversample: int = 2,
    *,
    offset: Parameter = None,
    noise_scale: Parameter = None,
    noise_base: Parameter = None,
    noise_tau: Parameter = None,
) -> Tensor:
    """Observe `source` through `lens`: data = PSF * (source(theta - alpha) + lens light) + noise.

    Parameters
    ----------
    name : str
    lens : Mass
    source : PixelSource, BlobSource or Sersic
    observed : Imaging, or a dict of them by band
    lens_light : MultiGaussian or Sersic, optional
        Either brings a flat sky with it.
    oversample : int
        Rays along each side of a pixel.
    offset : float or tensor (bands - 1, 2), optional
        Added to x and y of each band after the first, in arcsec. By default inferred.
    noise_scale : float or tensor (bands,), optional
        Multiplies the noise, with a PixelSource or lens light. By default at least 1.
    noise_base, noise_tau : float or tensor (bands,), optional
        Otherwise the variance is noise^2 + base^2 + tau^2 model.

    Returns
    -------
    tensor (rows, columns) or (bands, rows, columns)
        The observed variable, which is zero outside the mask.
    """
    if isinstance(lens_light, SersicSum):
        lens_light = SersicLight(lens_light)
    if not isinstance(lens_light, LensLight | None):
        raise TypeError(f"lens_light must be a MultiGaussian or a Sersic, not {lens_light!r}")
    if not isinstance(lens, Mass):
        raise TypeError(f"lens must be a mass component, such as pl.SIE('lens'), not {lens!r}")
    if not isinstance(source, Source):
        raise TypeError(
            f"source must be a source, such as pl.PixelSource('source'), not {source!r}"
        )
    if source.is_attached:
        raise ValueError(f"{source.name} already belongs to a LensedImage: declare a new source")
    data = dict(observed) if isinstance(observed, Mapping) else {"": observed}
    if not data or not all(isinstance(band, Imaging) for band in data.values()):
        raise TypeError("observed must be an Imaging, as from pl.read_imaging, or a dict of them")
    noise = {"noise_scale": noise_scale, "noise_base": noise_base, "noise_tau": noise_tau}
    given = {key: value for key, value in noise.items() if value is not None}
    return LensSystem(name, lens, source, lens_light, data, oversample, offset, given).variable
