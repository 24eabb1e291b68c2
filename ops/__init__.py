"""PyTensor Ops over numba kernels. They take and return arrays, and do not import PyMC."""

if __name__ != "pymc_lensing.ops":  # under another name, the import would corrupt numba's cache
    raise ImportError("import this package as pymc_lensing.ops")

from pymc_lensing.ops.convolution import blur
from pymc_lensing.ops.deflection import shoot
from pymc_lensing.ops.interpolation import interpolate, standardise
from pymc_lensing.ops.inversion import log_evidence, normal_equations, source_posterior
from pymc_lensing.ops.noise import noise_density
from pymc_lensing.ops.sersic import sersic

__all__ = [
    "blur", "interpolate", "log_evidence", "noise_density", "normal_equations", "sersic", "shoot",
    "source_posterior", "standardise",
]  # fmt: skip
