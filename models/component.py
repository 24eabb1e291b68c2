"""What all components share: named parameters, each given by the user or left to a default."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_lensing.data.ellipticity import convert_ratio, convert_to_components
from pymc_lensing.data.imaging import Imaging
from pymc_lensing.data.validation import Floats, convert_quantity
from pymc_lensing.tensors import Tensor

type Parameter = float | Tensor | None

POSITIVE, UNBOUNDED = (0, np.inf), (-np.inf, np.inf)
PRIOR_SCALE_INFIX = "::field_"
_ANGULAR_WORDS = {"x", "y", "radius", "core", "width", "spread", "centre", "offset", "position"}
_CENTRE_SD, _SEEN_CENTRE_SD = 0.1, 0.02  # radii of the region. Mass follows light closely


def get_unit(key: str) -> str:
    """Return the unit to which a parameter's astropy quantity is converted."""
    words = set(key.split("_"))
    if "angle" in words:
        return "deg"
    return "arcsec" if words & _ANGULAR_WORDS and "log" not in words else ""


def declare_prior_scale(name: str, value: Any) -> Tensor:
    """Declare a number from the data that a default prior depends on."""
    return pm.Data(name, np.array(value, float))


def build_ellipticity(axis_ratio: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    """Return e1 and e2, which are NaN for an axis ratio above 1."""
    modulus = pt.switch(axis_ratio <= 1, convert_ratio(axis_ratio), np.nan)
    return convert_to_components(modulus, angle, pt)


class PriorScales(NamedTuple):
    """Where the data lie on the sky, in arcsec. They are NaN until a LensedImage binds them."""

    x: Tensor
    y: Tensor
    radius: Tensor
    centre_sd: Tensor  # how far the lens may be from (x, y)


class Component:
    """A named part of a model. Default priors are made at once, and scaled by `bind`."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"{type(self).__name__} takes its name first, such as 'lens'")
        model = pm.Model.get_context(error_if_none=False)
        self.name = name
        self.full_name = model.name_for(name) if model else name  # with a nested model's prefix
        self.parameters: dict[str, Tensor] = {}

    def __repr__(self) -> str:
        tensors = {key: pt.as_tensor(value) for key, value in self.parameters.items()}
        shown = (
            f"{key}={value.name or getattr(value, 'data', '...')}" for key, value in tensors.items()
        )
        return f"{type(self).__name__}({', '.join([repr(self.name), *shown])})"

    @cached_property
    def prior_scales(self) -> PriorScales:
        prefix = self.name + PRIOR_SCALE_INFIX
        scales = [declare_prior_scale(prefix + key, 1.0) for key in PriorScales._fields]
        for scale in scales:
            scale.set_value(np.nan)  # which pm.Data does not take
        return PriorScales(*scales)

    def bind(self, data: Imaging, light_centre: Floats | None = None) -> None:
        """Scale the default priors to the first data set that the component meets."""
        if "prior_scales" not in vars(self):  # no default asked for them
            return
        scales = self.prior_scales
        if pm.modelcontext(None).root.named_vars.get(scales.radius.name) is not scales.radius:
            raise ValueError(
                f"{self.name} has priors in another model: declare it again in this one"
            )
        if np.isnan(scales.radius.get_value()):
            x, y = data.centre if light_centre is None else light_centre
            centre_sd = (_CENTRE_SD if light_centre is None else _SEEN_CENTRE_SD) * data.radius
            for variable, value in zip(scales, (x, y, data.radius, centre_sd), strict=True):
                variable.set_value(value)

    def declare(
        self,
        key: str,
        given: Parameter,
        default: Callable[[str], Tensor] | None = None,
        limits: tuple[float, float] = UNBOUNDED,
        closed: bool = False,
    ) -> Tensor:
        """Record a parameter of any shape, as `declare_scalar` does one number."""
        label = f"{self.name}::{key}"
        if given is None:
            if default is None or pm.Model.get_context(error_if_none=False) is None:
                raise TypeError(f"{label} has no value: give one, or declare it inside a pm.Model")
            given = default(label)
        elif not isinstance(given, Variable):
            given = np.asarray(convert_quantity(label, given, get_unit(key)), dtype=float)
            low, high = limits
            inside = (low <= given) & (given <= high) if closed else (low < given) & (given < high)
            if not np.all(inside & np.isfinite(given)):
                raise ValueError(f"{label} must lie between {low} and {high}, not {given}")
        self.parameters[key] = pt.as_tensor(given).astype("float64")
        return self.parameters[key]

    def declare_scalar(
        self,
        key: str,
        given: Parameter,
        default: Callable[[str], Tensor] | None = None,
        limits: tuple[float, float] = UNBOUNDED,
        closed: bool = False,
    ) -> Tensor:
        """Record a scalar parameter, so that results report it.

        Parameters
        ----------
        key : str
            Its name within the component.
        given : float, tensor or None
            The user's number or PyMC variable.
        default : callable, optional
            Takes a name and declares the prior, if `given` is None.
        limits, closed
            The range in which a given number must lie, and whether its ends belong to it.

        Returns
        -------
        tensor ()
        """
        value = self.declare(key, given, default, limits, closed)
        if value.ndim:
            raise ValueError(f"{self.name}::{key} must be a scalar, but has {value.ndim} axes")
        return value

    def declare_per_band(
        self, key: str, given: Parameter, band_count: int, default: Any, closed: bool = False
    ) -> list[Tensor]:
        """Return a positive value for each band. `default` takes a name and a shape."""
        shape = (band_count,) if band_count > 1 else ()
        value = self.declare(key, given, lambda name: default(name, shape), POSITIVE, closed)
        if value.type.shape not in [(), (band_count,), (None,)]:
            raise ValueError(
                f"{self.name}::{key} needs one value, or one for each of {band_count} bands"
            )
        return [value[index] if value.ndim else value for index in range(band_count)]

    def declare_ellipticity(
        self,
        e1: Parameter,
        e2: Parameter,
        axis_ratio: Parameter,
        angle: Parameter,
        min_axis_ratio: float,
    ) -> tuple[Tensor, Tensor]:
        """Return e1 and e2, from whichever of the two forms the user chose."""
        if axis_ratio is None and angle is None:
            limit = convert_ratio(min_axis_ratio)
            for key, value in (("e1", e1), ("e2", e2)):
                self.declare_scalar(
                    key, value, lambda name: pm.Normal(name, 0, 0.2), (-limit, limit)
                )
        elif e1 is None and e2 is None:
            axis_ratio = self.declare_scalar(
                "axis_ratio",
                axis_ratio,
                lambda name: pm.Uniform(name, 0.2, 1),
                (min_axis_ratio, 1),
                True,
            )
            angle = self.declare_scalar("angle", angle, lambda name: pm.Uniform(name, 0, 180))
            self.parameters["e1"], self.parameters["e2"] = build_ellipticity(axis_ratio, angle)
        else:
            raise ValueError(f"{self.name} takes e1 and e2, or axis_ratio and angle, but not both")
        return self.parameters["e1"], self.parameters["e2"]

    def declare_centre(
        self, x: Parameter, y: Parameter, spread: float | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return x and y, by default where the lens is expected, or within `spread` radii of that."""

        def declare_default(name: str) -> Tensor:
            scales = self.prior_scales
            sd = spread * scales.radius if spread else scales.centre_sd
            return pm.Normal(name, scales.x if name.endswith("x") else scales.y, sd)

        return self.declare_scalar("x", x, declare_default), self.declare_scalar(
            "y", y, declare_default
        )
