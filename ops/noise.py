"""The log-likelihood of independent Gaussian noise whose variance depends on the model."""

import math

import numpy as np

from pymc_lensing.ops._numba.jit import Floats, kernel
from pymc_lensing.ops._numba.vector_math import log
from pymc_lensing.ops.kernel_op import DensityOp


@kernel
def _noise_density(model: Floats, data: Floats, base: float, tau: float, sigma: Floats) -> float:
    """Compute the Gaussian log-likelihood of Brewer et al., equation 8.

        variance = sigma^2 + base^2 + tau^2 max(model, 0),
        ln L = -sum((data - model)^2 / variance + ln(2 pi variance)) / 2.

    Differentiable with respect to `model`, `data`, `base` and `tau`.

    Parameters
    ----------
    model, data : tensor (p,)
        Predicted and observed pixel values, in image units.
    base : scalar
        Standard deviation of additional uniform noise, in image units.
    tau : scalar
        Shot-noise coefficient, in the square root of image units.
    sigma : tensor (p,)
        Known standard deviation of each pixel, in image units.

    Returns
    -------
    scalar
        ln L, or -inf if it is not finite. `evaluate` returns a tuple of ln L and its 4 gradients.
    """
    total = 0.0
    for i in range(len(data)):
        variance = sigma[i] ** 2 + base**2 + tau**2 * max(model[i], 0.0)
        total += (data[i] - model[i]) ** 2 / variance + log(2 * math.pi * variance)
    return -total / 2 if math.isfinite(total) else -np.inf


@kernel
def _noise_density_and_gradient(
    model: Floats, data: Floats, base: float, tau: float, sigma: Floats
) -> tuple[float, Floats, Floats, float, float]:
    value = _noise_density(model, data, base, tau, sigma)
    grad_model, grad_data = np.zeros(len(data)), np.zeros(len(data))
    grad_base_squared = grad_tau_squared = 0.0
    if value > -np.inf:
        for i in range(len(data)):
            signal = max(model[i], 0.0)
            precision = 1 / (sigma[i] ** 2 + base**2 + tau**2 * signal)
            grad_mean = (data[i] - model[i]) * precision
            grad_variance = (grad_mean**2 - precision) / 2
            grad_model[i] = grad_mean + (tau**2 * grad_variance if signal > 0 else 0.0)
            grad_data[i] = -grad_mean
            grad_base_squared += grad_variance
            grad_tau_squared += grad_variance * signal
    return value, grad_model, grad_data, 2 * base * grad_base_squared, 2 * tau * grad_tau_squared


noise_density = DensityOp(_noise_density_and_gradient, _noise_density, "(p),(p),(),(),(p)", wrt=4)
