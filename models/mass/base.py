"""The base of all mass components, and the lens that is their sum."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import graph_replace

from pymc_lensing import ops
from pymc_lensing.data.validation import Floats, convert_quantity
from pymc_lensing.models.component import Component
from pymc_lensing.tensors import Tensor

ROW_FIELDS = ("einstein_radius", "e1", "e2", "x", "y", "core")  # of an isothermal profile's row


class ProfileTable(NamedTuple):
    """Built-in profiles, in the form that `ops.shoot` takes."""

    kinds: Tensor
    rows: Tensor


class Mass(Component):
    """A part of a lens. To add a profile, subclass this and write `deflection` in PyTensor.

    Parameters
    ----------
    name : str
        The prefix of its variables. Record each with `declare_scalar`.
    """

    galaxies: Floats = np.zeros((0, 4))  # x, y, e1 and e2 of those known before the fit
    max_blob_counts: Mapping[Tensor, Tensor] = {}  # by the placeholder of each summed-out count

    def __add__(self, other: Mass) -> MassSum:
        if not isinstance(other, Mass):
            return NotImplemented
        return MassSum([*self.terms, *other.terms])

    @property
    def terms(self) -> Sequence[Mass]:
        """The components that the user added."""
        return [self]

    @property
    def parts(self) -> Sequence[Mass]:
        """The same, with a Group's primary apart from its other members."""
        return [self]

    @property
    def has_clumps(self) -> bool:
        return any(part.max_blob_counts for part in self.parts)

    @property
    def galaxy_count(self) -> int:
        """It leaves out shear, and any unknown number of clumps."""
        sized = [
            part
            for part in self.parts
            if "einstein_radius" in part.parameters and not part.max_blob_counts
        ]
        return sum(len(part.galaxies) - 1 if len(part.galaxies) else 1 for part in sized)

    def find_part_with(self, key: str) -> Mass | None:
        """Return the first part that has a scalar parameter of this name."""
        parts = (part for part in self.parts if key in part.parameters and not part.max_blob_counts)
        return next((part for part in parts if not part.parameters[key].ndim), None)

    def build_table(self) -> ProfileTable | None:
        """Return its built-in profiles, or None if `deflection` alone defines it."""
        return None

    def deflection(self, x: Any, y: Any) -> tuple[Tensor, Tensor]:
        """Return the deflection alpha, such that a ray lands at beta = theta - alpha(theta).

        Parameters
        ----------
        x, y : array or tensor
            Image-plane positions of any one shape, in arcsec.

        Returns
        -------
        alpha_x, alpha_y : tensor
            Of the same shape, in arcsec.
        """
        x, y = (
            pt.as_tensor(axis).astype("float64")
            for axis in convert_quantity("x and y", (x, y), "arcsec")
        )
        if x.broadcastable != y.broadcastable:
            x, y = pt.broadcast_arrays(x, y)
        # An override that calls this method asks for the built-in profile.
        alpha = _sum_deflections(
            self.terms, x.ravel(), y.ravel(), is_lens_equation=False, caller=self
        )
        for part in self.parts:
            if part.max_blob_counts:
                alpha = graph_replace(alpha, dict(part.max_blob_counts), strict=False)
        alpha_x, alpha_y = pt.split(
            alpha, [1, 1], n_splits=2
        )  # its gradient is quicker than indexing's
        return alpha_x.reshape(x.shape), alpha_y.reshape(x.shape)

    def trace_rays(self, points: Tensor) -> Tensor:
        """Apply the lens equation to image-plane `points` of shape (2, n), in arcsec."""
        return _sum_deflections(self.terms, points[0], points[1], is_lens_equation=True)


def _sum_deflections(
    terms: Sequence[Mass], x: Tensor, y: Tensor, is_lens_equation: bool, caller: Mass | None = None
) -> Tensor:
    """Return alpha, or theta - alpha. One kernel takes every term that does not override `deflection`."""
    custom_terms = [
        term
        for term in terms
        if type(term).deflection is not Mass.deflection and term is not caller
    ]
    tables = [ProfileTable(np.zeros(0, int), np.zeros((0, len(ROW_FIELDS))))]
    for part in (part for term in terms if term not in custom_terms for part in term.parts):
        if (table := part.build_table()) is None:
            raise NotImplementedError(f"{type(part).__name__} must define deflection(x, y)")
        tables.append(table)
    kinds, rows = map(pt.concatenate, zip(*(tables[1:] or tables), strict=True))
    keep, sign = (1.0, -1.0) if is_lens_equation else (0.0, 1.0)
    total = ops.shoot(x, y, rows, kinds, keep, sign)
    for term in custom_terms:
        total += sign * pt.stack(term.deflection(x, y))
    return total


class MassSum(Mass):
    """A sum of mass components, made with `+`. The first with an Einstein radius is the primary."""

    def __init__(self, terms: Sequence[Mass]) -> None:
        super().__init__("+".join(term.name for term in terms))
        self._terms = terms

    def __repr__(self) -> str:
        return " + ".join(map(repr, self._terms))

    @property
    def terms(self) -> Sequence[Mass]:
        return self._terms

    @property
    def parts(self) -> Sequence[Mass]:
        return [part for term in self._terms for part in term.parts]
