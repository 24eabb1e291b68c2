"""The problems that we and the peers are timed on, and the stopwatch. Import this first."""

import json
import os
import sys
import time
from pathlib import Path

os.environ |= {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "NUMBA")}
os.environ |= {"JAX_ENABLE_X64": "True", "JAX_PLATFORMS": "cpu", "NPROC": "1"}

import numpy as np

FOLDER = Path(__file__).parent / "work"
PIXEL, SIZE, NOISE, ANNULUS = 0.05, 100, 0.01, (0.5, 2.0)
AXIS = PIXEL / 2 * np.linspace(0.5 - SIZE, SIZE - 0.5, 2 * SIZE)
X, Y = (coordinate.ravel() for coordinate in np.meshgrid(AXIS, AXIS))
PULLS = np.random.default_rng(0).normal(size=(2, X.size))  # D's gradient is of this weighted sum

LENS = [1.2, 0.0714, 0.1237, 0.0, 0.0]  # Einstein radius, e1, e2, x, y
SHAPES = {"sie": [], "pl": [2.05], "nfw": [5.0]}
SHEAR = [0.04, -0.02]
# Surface brightness at the effective radius, that radius, index, e1, e2, x, y.
SOURCES = [
    [25.0, 0.20, 1.5, -0.135, -0.113, 0.08, 0.05],
    [20.0, 0.06, 1.0, 0.085, 0.071, -0.12, 0.10],
    [15.0, 0.08, 1.2, -0.192, 0.161, 0.22, -0.08],
    [20.0, 0.05, 0.8, 0.009, -0.052, 0.00, -0.16],
    [10.0, 0.10, 2.0, -0.031, 0.174, 0.18, 0.24],
]
SCENES = [("sie", 1), ("sie", 5), ("pl", 1)]


def load(name):
    return np.load(FOLDER / f"{name}.npy")


def scene_vector(family, count):
    return np.array([*LENS, *SHAPES[family], *SHEAR, *np.ravel(SOURCES[:count])])


def scene_parts(vector, family):
    """The lens's, the shear's and each source's stretch of a vector."""
    end = len(LENS) + len(SHAPES[family])
    starts = range(end + 2, vector.shape[0], 7)
    return vector[:end], vector[end : end + 2], [vector[i : i + 7] for i in starts]


def wanted(workload):
    return workload[0] in sys.argv[1]


def report(workload, milliseconds, **details):
    print("RESULT", json.dumps({"workload": workload, "ms": milliseconds, **details}), flush=True)


def clock(workload, function, vector, calls=1):
    """Report the median time over a second of calls, none with the same argument."""
    function(vector)
    times = []
    while sum(times) < 1 or len(times) < 5:
        argument = vector + 1e-8 * (len(times) + 1)
        start = time.perf_counter()
        function(argument)
        times.append(time.perf_counter() - start)
    report(workload, 1e3 * np.median(times) / calls)


def clock_jax(workload, function, vector, batch=8):
    """A JAX function alone and in batches, and its gradient in both directions."""
    import jax

    def ready(f):
        compiled = jax.jit(f)
        return lambda v: jax.block_until_ready(compiled(v))

    def scalar(v):
        out = function(v)
        return out[0] @ PULLS[0] + out[1] @ PULLS[1] if workload[0] == "D" else out

    clock(workload, ready(function), vector)
    clock(f"{workload}, gradient", ready(jax.value_and_grad(scalar)), vector)
    if workload[0] == "D":
        forward = jax.jacfwd(lambda v: (scalar(v), scalar(v)), has_aux=True)
        clock(f"{workload}, gradient", ready(forward), vector)
    elif batch:
        clock(workload, ready(jax.vmap(function)), np.tile(vector, (batch, 1)), batch)
