"""The lens in the COOLEST standard (Galan et al. 2023), with the first band's data beside it.

Its x and y are ours. Its angles count from +y, which it takes to be north.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from astropy.io import fits
from coolest.template import lazy as template
from coolest.template.standard import COOLEST

from pymc_lensing.data.ellipticity import convert_ratio, convert_to_polar
from pymc_lensing.data.writing import write_file_atomically
from pymc_lensing.ops.nfw_table import mean_convergence
from pymc_lensing.results import stored

_NFW_NOTE = "rho_c is in critical surface densities an arcsecond; the ellipticity is in the mass"
_ESTIMATE_NOTE = "the posterior mean of the largest mode; the standard has no name for it but MAP"


def _convert_to_polar_from_y(first: float, second: float) -> tuple[float, float]:
    modulus, angle = convert_to_polar(first, second)
    return modulus, angle % 180 - 90


def _convert_profile(kind: str, parameters: dict[str, float]) -> tuple[str, dict[str, float]]:
    if kind == "Shear":
        strength, angle = _convert_to_polar_from_y(parameters["gamma1"], parameters["gamma2"])
        return "ExternalShear", {"gamma_ext": strength, "phi_ext": angle}
    e, angle = _convert_to_polar_from_y(parameters["e1"], parameters["e2"])
    shape = {
        "q": convert_ratio(e),
        "phi": angle,
        "center_x": parameters["x"],
        "center_y": parameters["y"],
    }
    if kind == "NFW":
        scale = parameters["scale_radius"]
        inside = (
            mean_convergence(1.0)[0] / mean_convergence(parameters["einstein_radius"] / scale)[0]
        )
        return "NFW", shape | {"r_s": scale, "rho_c": inside / (4 * (1 - np.log(2)) * scale)}
    shape["theta_E"] = parameters["einstein_radius"]
    if kind == "PowerLaw":
        return "PEMD", shape | {"gamma": parameters["slope"]}
    if kind not in ("SIE", "NIE"):
        raise ValueError(f"the profile {kind} has no conversion to COOLEST")
    if parameters.get("core"):
        return "NIE", shape | {"r_core": parameters["core"]}
    return "SIE", shape


def _build_entity(kind: str, name: str, parameters: dict[str, float], redshift: float) -> Any:
    profile, values = _convert_profile(kind, parameters)
    mass = template.MassModel(profile)
    for key, value in values.items():
        mass[0].parameters[key].set_point_estimate(float(value))
    return (template.MassField if kind == "Shear" else template.Galaxy)(
        name, redshift, mass_model=mass
    )


def write_coolest(
    idata: xr.DataTree, directory: Path, image: str | None, redshifts: Any, cosmology: Any
) -> None:
    """With no redshifts, which the standard requires, 0.5 and 2 stand in. Deflections ignore them."""
    band, (lens_redshift, source_redshift) = (
        stored.get_band(idata, None, image),
        redshifts or (0.5, 2.0),
    )
    scale = band.attrs["pixel_scale"]

    def write_grid(name: str, values: Any, fill: float = 0.0) -> Any:
        """The package takes only square arrays, so others are padded about their centre."""
        side, shape = max(values.shape), np.array(values.shape)
        before = (side - shape) // 2
        padded = np.pad(values, np.transpose([before, side - shape - before]), constant_values=fill)
        with write_file_atomically(directory / f"coolest_{name}.fits") as file:
            fits.writeto(file, padded, overwrite=True)
        spans = [
            (float(scale * low), float(scale * (low + side))) for low in -(shape / 2 + before)[::-1]
        ]
        return template.PixelatedRegularGrid(
            f"coolest_{name}.fits", *spans, fits_file_dir=str(directory)
        )

    noise = template.NoiseMap(write_grid("noise", band["fitted_noise"].fillna(np.inf), np.inf))
    entities = [
        _build_entity(kind, name, parameters, lens_redshift)
        for kind, name, parameters in stored.get_profiles(idata, image)
    ]
    notes = {
        key: json.loads(idata.attrs[key]) for key in ("versions", "settings") if key in idata.attrs
    }
    coolest = COOLEST(
        "MAP",
        template.CoordinatesOrigin(),
        template.LensingEntityList(*entities, template.Galaxy("source", source_redshift)),
        template.Observation(write_grid("image", band["image"]), noise=noise),
        template.Instrument(scale, psf=template.PixelatedPSF(write_grid("psf", band["psf"]))),
        template.Cosmology(*((cosmology.H0.value, cosmology.Om0) if cosmology else (70.0, 0.3))),
        metadata=notes
        | {
            "redshifts_known": bool(redshifts),
            "axes": "the image's",
            "NFW": _NFW_NOTE,
            "point_estimate": _ESTIMATE_NOTE,
        },
    )
    with write_file_atomically(directory / "coolest.json") as file:
        file.write_text(coolest.to_JSON(indent=1, exclude_keys=coolest.exclude_keys), "utf-8")
