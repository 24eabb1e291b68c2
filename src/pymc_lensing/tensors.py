"""PyTensor helpers that the models and the samplers share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from numpy.typing import NDArray
from pymc.pytensorf import find_rng_nodes
from pytensor.compile import Mode
from pytensor.graph import ancestors

from pymc_lensing.data.validation import Floats

type Tensor = Any  # PyTensor's operators are untyped
type InputArrays = Mapping[str, NDArray[Any]]  # values of shared variables, by their unique names

# Graphs that run a few thousand times at most are sooner interpreted than compiled. From about a
# hundred runs, it pays to simplify them first.
INTERPRETED = Mode(linker="py", optimizer="minimum_compile")
SIMPLIFIED = Mode(linker="py", optimizer="fast_compile")


def create_input(name: str, value: Any) -> Tensor:
    """Return data for a graph. As a constant, or with a static shape, each data set would recompile it."""
    return pytensor.shared(np.array(value, order="C"), name=name)


def evaluate_fixed(tensor: Tensor) -> Floats:
    """Return the value of a tensor that depends on no random variable."""
    if find_rng_nodes([tensor]):
        names = [v.name for v in ancestors([tensor]) if v.name and v.owner and find_rng_nodes([v])]
        raise ValueError(
            f"{', '.join(names) or 'parameters'} must be fixed numbers, not random variables"
        )
    return np.asarray(tensor.eval(mode=INTERPRETED))


def draw_standard_normals(size: Tensor) -> Tensor:
    rng = pt.random.shared_rng(seed=None)
    return pt.random.normal(size=(size,), rng=rng, return_next_rng=True)[1]
