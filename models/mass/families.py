"""The lens families of Dye et al. (2008), by the names that the command line uses."""

from typing import Any

from pymc_lensing.family_names import FAMILY_CLASS_NAMES
from pymc_lensing.models.mass import ellipsoids
from pymc_lensing.models.mass.base import Mass
from pymc_lensing.models.mass.ellipsoids import NFW, Ellipsoid
from pymc_lensing.models.mass.external_fields import Shear
from pymc_lensing.models.mass.group import Group

FAMILIES: dict[str, type[Ellipsoid]] = {
    key: getattr(ellipsoids, name) for key, name in FAMILY_CLASS_NAMES.items()
}


def declare_named_lens(
    name: str, nfw_scale_radius: float | None = None, members: Any = None
) -> Mass:
    """Declare a lens such as "pl+shear" in the current model, with default priors."""
    key = name.removesuffix("+shear")
    if key not in FAMILIES:
        raise ValueError(f"no lens {name!r}: choose from {', '.join(FAMILIES)}, each also +shear")
    family = FAMILIES[key]
    given: dict[str, Any] = {"scale_radius": nfw_scale_radius} if family is NFW else {}
    lens = family("lens", **given) if members is None else Group("lens", members, family, **given)
    return lens if key == name else lens + Shear("shear")
