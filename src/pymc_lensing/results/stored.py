"""The layout of a result, and the ways back from it that need no model.

Beside ArviZ's groups, `lensing/image0/lens` holds the first LensedImage's lens and curves, and
`lensing/image0/band0` its first band's data and maps.
"""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_lensing.data.footprint import Footprint
from pymc_lensing.data.imaging import Imaging
from pymc_lensing.data.validation import Floats, validate_choice
from pymc_lensing.models.mass.base import Mass, MassSum
from pymc_lensing.models.mass.external_fields import Shear
from pymc_lensing.models.mass.families import FAMILIES

FORMAT = 2
PROFILES = {family.__name__: family for family in (*FAMILIES.values(), Shear)}


def describe_footprint(footprint: Footprint) -> xr.Dataset:
    data, plane = footprint.data, ("y", "x")
    arrays = {
        "image": (plane, data.image),
        "noise": (plane, data.noise),
        "mask": (plane, data.mask),
        "psf": (("psf_y", "psf_x"), data.psf),
        "placement": (("xy", "column_row_one"), data.placement),
    }
    settings = {"pixel_scale": data.pixel_scale, "oversample": footprint.oversample}
    crop = {"uncropped_shape": data.uncropped_shape, "crop_origin": data.crop_origin}
    provenance = {"excluded_pixels": data.excluded, "notes": json.dumps(data.notes)}
    return xr.Dataset(arrays, attrs=settings | crop | provenance)


def _uncrop(band: xr.Dataset, maps: Any) -> Floats:
    """Pad maps of a band with NaN, to the shape of the image as it was read."""
    shape = np.array(band["image"].shape)
    before = np.array(band.attrs.get("crop_origin", (0, 0)))  # format 1 was never cropped
    after = band.attrs.get("uncropped_shape", shape) - before - shape
    widths = [(0, 0)] * (np.ndim(maps) - 2) + list(zip(before, after, strict=True))
    return np.pad(maps, widths, constant_values=np.nan)


def build_footprint(band: xr.Dataset) -> Footprint:
    image, noise, psf, mask = (band[key].values for key in ("image", "noise", "psf", "mask"))
    # The stored arrays are as they were fitted, so they bypass input validation. On an image of
    # zeros, the placeholder noise is not compared with the sky.
    data = Imaging(np.zeros(image.shape), 1.0, [[1.0]], band.attrs["pixel_scale"], mask=mask)
    data.image, data.noise, data.psf, data.placement = image, noise, psf, band["placement"].values
    return Footprint(data, int(band.attrs["oversample"]))


def _select_by_name(named: dict[str, Any], kind: str, name: str | None) -> Any:
    if name is not None and name not in named:
        raise ValueError(f"this result has no {kind} {name!r}, only {list(named)}")
    return named[next(iter(named)) if name is None else name]


def _get_images(idata: xr.DataTree) -> dict[str, xr.DataTree]:
    nodes = idata.children["lensing"].children if "lensing" in idata.children else {}
    return {nodes[f"image{i}"].attrs["name"]: nodes[f"image{i}"] for i in range(len(nodes))}


def list_image_names(idata: xr.DataTree) -> list[str]:
    return list(_get_images(idata))


def _get_groups(idata: xr.DataTree, image: str | None) -> dict[str, xr.Dataset]:
    if not _get_images(idata):
        raise ValueError(
            "this result holds no lens reconstruction. pl.sample stores one, and "
            "pl.reconstruct(idata, model) adds it to the result of another sampler"
        )
    if (found := idata["lensing"].attrs["format"]) > FORMAT:
        raise ValueError(f"this result has format {found}: upgrade pymc-lensing to read it")
    children = _select_by_name(_get_images(idata), "image", image).children
    return {name: node.to_dataset() for name, node in children.items()}


def get_system(idata: xr.DataTree, image: str | None = None) -> xr.Dataset:
    """What the bands of the LensedImage with this name share; by default the first's."""
    return _get_groups(idata, image)["lens"]


def get_bands(idata: xr.DataTree, image: str | None = None) -> list[xr.Dataset]:
    groups = _get_groups(idata, image)
    return [groups[f"band{i}"] for i in range(len(groups) - 1)]


def get_band(idata: xr.DataTree, name: str | None = None, image: str | None = None) -> xr.Dataset:
    """One band's data and maps, by default the first's."""
    maps: xr.Dataset = _select_by_name(
        {b.attrs["name"]: b for b in get_bands(idata, image)}, "band", name
    )
    return maps


def problems(idata: xr.DataTree) -> list[str]:
    """Return each reason not to trust a fit.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of `sample` or `reconstruct`.

    Returns
    -------
    list of str
        Empty if every check passed.
    """
    if "problems" not in idata.attrs:
        get_system(idata)
    return list(json.loads(idata.attrs["problems"]))


def count_probability(
    idata: xr.DataTree, image: str | None = None, of: str | None = None
) -> pd.Series:
    """Return p(count | data) for the blobs of a BlobSource or the clumps of a BlobLens.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of `sample` or `reconstruct`.
    image : str, optional
        The name of a LensedImage; by default the first.
    of : {"source", "lens"}, optional
        By default the source if it has blobs, or else the lens.

    Returns
    -------
    pandas.Series
        Probabilities that sum to 1, indexed by the count.
    """
    keys = {"source": "count_probability", "lens": "clump_count_probability"}
    candidates = keys.values() if of is None else [keys[validate_choice("of", of, *keys)]]
    if not (found := [key for key in candidates if key in get_system(idata, image)]):
        raise ValueError(f"this result has no blobby {of or 'source or lens'}")
    return get_system(idata, image)[found[0]].to_series()


def lens_subtracted(
    idata: xr.DataTree, band_name: str | None = None, image: str | None = None
) -> Floats:
    """Return the image minus the posterior mean of the lens light and the sky.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of `sample` or `reconstruct`.
    band_name : str, optional
        The name of a band; by default the first.
    image : str, optional
        The name of a LensedImage; by default the first.

    Returns
    -------
    ndarray (rows, columns)
        In the image's units and its shape as it was read, with NaN outside the mask.
    """
    maps = get_band(idata, band_name, image)
    return _uncrop(maps, (maps["image"] - maps["lens_light"]).values)


def get_profiles(idata: xr.DataTree, image: str | None = None) -> list[Any]:
    """The kind, name and mean parameters of each of the lens's profiles."""
    parts = list(json.loads(get_system(idata, image).attrs["parts"]))
    if custom := [kind for kind, _, _ in parts if kind not in PROFILES]:
        raise ValueError(f"{custom[0]} is not one of this package's profiles, so cannot be rebuilt")
    return parts


def fitted_lens(idata: xr.DataTree, image: str | None = None) -> Mass:
    """Return the fitted lens with fixed parameters, for `simulate` or another model.

    The parameters are the means over the posterior's largest mode, or one typical draw if the lens
    has clumps. A user-defined profile raises a ValueError.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of `sample` or `reconstruct`.
    image : str, optional
        The name of a LensedImage; by default the first.

    Returns
    -------
    Mass
        The sum of the profiles. Each member of a Group and each clump is an NIE.
    """
    return MassSum(
        [PROFILES[kind](name, **values) for kind, name, values in get_profiles(idata, image)]
    )


def render_source_part(band: xr.Dataset, where: Callable[[Floats, Floats], Any]) -> Floats:
    """Return `lensed_part` on the band's stored pixels."""
    footprint = build_footprint(band)
    chosen = band["ray_brightness"].values * where(*band["rays"].values)
    return footprint.unflatten(footprint.blur(chosen))


def lensed_part(
    idata: xr.DataTree,
    where: Callable[[Floats, Floats], Any],
    band_name: str | None = None,
    image: str | None = None,
) -> Floats:
    """Return the lensed, PSF-convolved image of one region of the mean source.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of `sample` or `reconstruct`.
    where : callable
        Maps arrays of source-plane x and y, in arcsec, to a boolean array of their shape.
    band_name : str, optional
        The name of a band; by default the first.
    image : str, optional
        The name of a LensedImage; by default the first.

    Returns
    -------
    ndarray (rows, columns)
        In the image's units and its shape as it was read, with NaN outside the mask.
    """
    maps = get_band(idata, band_name, image)
    return _uncrop(maps, render_source_part(maps, where))


def posterior_predictive(
    idata: xr.DataTree, random_seed: int | None = None, image: str | None = None
) -> xr.DataTree:
    """Return the stored posterior draws of the source and the model, at most 24, with new noise.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of `sample` or `reconstruct`.
    random_seed : int, optional
        It affects only the noise.
    image : str, optional
        The name of a LensedImage; by default the first.

    Returns
    -------
    xarray.DataTree
        `source` (draw, source_y, source_x), the noise-free `model` (draw, y, x) and the noisy
        `image` (draw, y, x), in the image's units. Images are NaN outside the mask, and a large
        one is cropped around it. With named bands, each band is a child node.
    """
    rng, groups = np.random.default_rng(random_seed), {}
    for maps in get_bands(idata, image):
        model = build_footprint(maps).unflatten(maps["model_draws"].values)
        noisy = model + maps["fitted_noise"].values * rng.normal(size=model.shape)
        source = maps["source_draws"].rename(kept="draw")
        dims = ("draw", "y", "x")
        draws = xr.Dataset({"image": (dims, noisy), "model": (dims, model), "source": source})
        groups[maps.attrs["name"] or "/"] = draws
    return xr.DataTree.from_dict(groups)
