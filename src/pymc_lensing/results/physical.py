"""A fit's quantities with their uncertainties, in angles and, given redshifts, in kpc and masses."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from astropy import constants, units
from astropy.cosmology import FlatLambdaCDM

from pymc_lensing.data.validation import Floats, convert_quantity
from pymc_lensing.ops.nfw_table import mean_convergence
from pymc_lensing.results import stored
from pymc_lensing.results.geometry import unwrap_angles

SUN_R_BAND = 4.65  # absolute AB magnitude (Willmer 2018)

UNITS = {
    "einstein_radius": "arcsec", "axis_ratio": "", "angle": "deg", "position_angle": "deg E of N",
    "x": "arcsec", "y": "arcsec", "slope": "", "scale_radius": "arcsec", "core": "arcsec",
    "e1": "", "e2": "", "gamma1": "", "gamma2": "", "shear": "", "shear_angle": "deg",
    "shear_position_angle": "deg E of N", "magnification": "", "blob_count": "",
    "clump_count": "", "clump_einstein_radius": "arcsec", "clump_x": "arcsec", "clump_y": "arcsec",
    "critical_radius": "arcsec", "critical_mass": "Msun", "source_flux": "image units",
    "source_half_light_radius": "arcsec", "einstein_radius_kpc": "kpc", "einstein_mass": "Msun",
    "ring_mass": "Msun", "velocity_dispersion": "km/s", "kappa0": "1e10 Msun/kpc2",
    "mass_to_light": "solar",
}  # fmt: skip


@dataclass(frozen=True)
class Distances:
    kpc_per_arcsec: float
    critical_density: float  # solar masses per square kpc

    @classmethod
    def between(cls, redshifts: tuple[float, float], cosmology: Any = None) -> Distances:
        """By default in the flat cosmology with H0 = 70 and Om = 0.3."""
        lens, source = convert_quantity("redshifts", redshifts, "")
        if not 0 < lens < source < np.inf:
            raise ValueError(f"redshifts need 0 < lens < source, not {lens} and {source}")
        distance = (cosmology or FlatLambdaCDM(70, 0.3)).angular_diameter_distance
        density = constants.c**2 / (4 * np.pi * constants.G) * distance(source)
        density /= distance(lens) * distance(lens, source)
        arcsec = units.arcsec.to("rad")
        return cls(distance(lens).to_value("kpc") * arcsec, density.to_value("Msun / kpc2"))

    def convert(self, lens: Mapping[str, Any]) -> dict[str, Floats]:
        """Physical quantities from the primary's parameters (Dye et al., equations 6 to 9)."""
        radius = lens["einstein_radius"] * self.kpc_per_arcsec
        speed_squared = constants.G.to_value("kpc km2 / (Msun s2)") * self.critical_density * radius
        if "scale_radius" in lens:
            ratio = lens["einstein_radius"] / lens["scale_radius"]
            strength = 1 / np.vectorize(lambda x: mean_convergence(x)[0])(ratio)
        else:  # the paper's radius is sqrt(q) times ours
            slope, root_q = lens.get("slope", 2.0), np.sqrt(lens.get("axis_ratio", 1.0))
            strength = (3 - slope) / 2 * (root_q * radius) ** (slope - 1)
        return {
            "einstein_radius_kpc": radius,
            "einstein_mass": np.pi * radius**2 * self.critical_density,
            "velocity_dispersion": np.sqrt(speed_squared),
            "kappa0": strength * self.critical_density / 1e10,
        }


def format_with_error(mean: float, sd: float) -> str:
    """A value to the second digit of its error."""
    if not sd > 1e-12 * abs(mean):
        return f"{mean:.6g}"
    if abs(mean) >= 1e6:
        power = int(np.log10(abs(mean)))
        return f"({format_with_error(mean / 10**power, sd / 10**power)})e{power}"
    digits = max(1 - int(np.floor(np.log10(sd))), 0)
    return f"{mean:.{digits}f} ± {sd:.{digits}f}"


def _convert_magnitude(value: Any) -> float:
    unit = units.ABmag if isinstance(value, units.Magnitude) else units.mag
    return float(convert_quantity("a magnitude", value, unit))


def quantities(
    idata: xr.DataTree,
    redshifts: tuple[float, float] | None = None,
    cosmology: Any = None,
    absolute_magnitude: float | None = None,
    solar_magnitude: float = SUN_R_BAND,
    image: str | None = None,
) -> pd.DataFrame:
    """Summarise the posterior of the primary lens and the source.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of `sample` or `reconstruct`.
    redshifts : (float, float), optional
        Of the lens and the source. They add the physical quantities.
    cosmology : astropy.cosmology.FLRW, optional
        By default flat, with H0 = 70 km/s/Mpc and Om = 0.3.
    absolute_magnitude : float, optional
        Of the lens galaxy. With `redshifts`, it adds mass_to_light.
    solar_magnitude : float
        The Sun's absolute magnitude in the same band; by default AB in r.
    image : str, optional
        The name of a LensedImage; by default the first.

    Returns
    -------
    pandas.DataFrame
        A row for each quantity, with the columns mean, sd and unit. With several bands, the
        source's quantities are those of the band whose magnification has the smallest sd.

    Notes
    -----
    With D the angular diameter distances and R_E = D_l einstein_radius:

        Sigma_crit = c^2 D_s / (4 pi G D_l D_ls)
        einstein_mass = pi R_E^2 Sigma_crit
        velocity_dispersion = sqrt(G Sigma_crit R_E), as for a singular isothermal sphere
        mass_to_light = ring_mass / 10^(0.4 (solar_magnitude - absolute_magnitude))

    ring_mass is the projected mass of all profiles inside the circle of radius R_E.
    """
    system, bands = stored.get_system(idata, image), stored.get_bands(idata, image)
    draws = {key: system[key].values.ravel() for key in UNITS if key in system}
    best = min(bands, key=lambda band: float(band["magnification"].std()))
    draws |= {key: best[key].values for key in UNITS if key in best.data_vars}
    for key in ("angle", "shear_angle") if "east_north" in system else ():
        if key in draws:
            turn = np.radians(draws[key])
            east, north = system["east_north"].values @ [np.cos(turn), np.sin(turn)]
            draws[key.replace("angle", "position_angle")] = unwrap_angles(
                np.degrees(np.arctan2(east, north))
            )
    if absolute_magnitude is not None and redshifts is None:
        raise ValueError("a mass-to-light ratio needs redshifts too")
    if redshifts is not None and "einstein_radius" in draws:
        distances = Distances.between(redshifts, cosmology)
        draws |= distances.convert(draws)
        for key in ("ring", "critical"):
            if f"{key}_integral" in system:
                area = system[f"{key}_integral"].values * distances.kpc_per_arcsec**2
                draws[f"{key}_mass"] = area * distances.critical_density
        if absolute_magnitude is not None:
            sun, galaxy = (
                _convert_magnitude(solar_magnitude),
                _convert_magnitude(absolute_magnitude),
            )
            luminosity = 10 ** (0.4 * (sun - galaxy))
            draws["mass_to_light"] = draws["ring_mass"] / luminosity
    finite = {key: draws[key][np.isfinite(draws[key])] for key in UNITS if key in draws}
    rows = {key: (v.mean(), v.std(), UNITS[key]) for key, v in finite.items() if v.size}
    return pd.DataFrame.from_dict(rows, "index", columns=["mean", "sd", "unit"])


def members(
    idata: xr.DataTree,
    redshifts: tuple[float, float] | None = None,
    cosmology: Any = None,
    image: str | None = None,
) -> pd.DataFrame:
    """Summarise the posterior of each member of a Group.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of `sample` or `reconstruct`.
    redshifts : (float, float), optional
        Of the lens and the source.
    cosmology : astropy.cosmology.FLRW, optional
        By default flat, with H0 = 70 km/s/Mpc and Om = 0.3.
    image : str, optional
        The name of a LensedImage; by default the first.

    Returns
    -------
    pandas.DataFrame
        A row for each member, with a mean and a `_sd` column for x, y and einstein_radius in
        arcsec, and for axis_ratio. `redshifts` adds einstein_mass, in solar masses inside the
        member's own Einstein radius, and velocity_dispersion in km/s, as in `quantities`.
    """
    system = stored.get_system(idata, image)
    if "member" not in system.dims:
        raise ValueError("this result has no Group")
    keys = ("x", "y", "axis_ratio", "einstein_radius")
    draws = {
        key: system[f"member_{key}"].values.reshape(-1, system.sizes["member"]) for key in keys
    }
    if redshifts is not None:
        physical = Distances.between(redshifts, cosmology).convert(draws)
        draws |= {key: physical[key] for key in ("einstein_mass", "velocity_dispersion")}
    columns = {}
    for key, values in draws.items():
        columns[key], columns[f"{key}_sd"] = values.mean(axis=0), values.std(axis=0)
    return pd.DataFrame(columns).rename_axis("member")
