"""Threads must keep results in order, keep to `cores`, and share no input that one of them binds."""

import threading
import time

import numpy as np
import pymc as pm
import pytest

from pymc_lensing.sampling.density import Density
from pymc_lensing.sampling.parameter_vector import ParameterVector
from pymc_lensing.sampling.thread_pool import create_thread_pool


@pytest.mark.parametrize("cores", [1, 2, 5])
def test_results_return_in_order_from_no_more_threads_than_cores(cores):
    running, thread_counts = set(), []

    def square(number):
        running.add(threading.get_ident())
        thread_counts.append(len(running))
        time.sleep(0.001)
        running.remove(threading.get_ident())
        return number**2

    with create_thread_pool(cores) as pool:
        direct = [pool.map_evaluations(square, range(count)) for count in range(9)]
        in_tasks = pool.map_tasks(
            lambda count: pool.map_evaluations(square, range(count)), range(9)
        )
        with pytest.raises(ZeroDivisionError):
            pool.map_evaluations(lambda number: 1 / (number - 6), range(9))
    assert direct == in_tasks == [[n**2 for n in range(count)] for count in range(9)]
    assert max(thread_counts) <= cores


def test_bound_inputs_leave_the_original_density_unchanged():
    with pm.Model() as model:
        pm.Normal("x", pm.Data("mean", 1.0))
    with create_thread_pool(1) as pool:
        original = Density(ParameterVector(model), model.logp(), pool)
        bound = original.bind_inputs({"mean": np.array(3.0)})
        for density, expected in ((original, 1), (bound, 3), (original, 1)):
            assert density.compute_logp_and_gradient(np.zeros((1, 1)))[1].item() == expected


def test_a_gradient_that_is_not_finite_leaves_the_density_finite():
    with pm.Model() as model:
        pm.Potential("cusp", -pm.math.sqrt(abs(pm.Normal("x"))))
    with create_thread_pool(1) as pool:
        density = Density(ParameterVector(model), model.logp(), pool)
        logp, gradient = density.compute_logp_and_gradient(np.zeros((1, 1)))
    assert logp.item() == pytest.approx(-np.log(2 * np.pi) / 2)
    assert gradient.item() == 0
