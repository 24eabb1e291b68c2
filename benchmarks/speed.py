"""Time us and the peers on one core, back to back. Usage: speed.py [WORKLOADS, such as DPXE]

uv installs each peer in an environment of its own. E takes the peer about a quarter of an hour.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent.resolve()
PEERS = {
    "JAXtronomy": ("time_jax_codes.py", "jaxtronomy==0.1.3 numba"),
    "Herculens": (
        "time_jax_codes.py",
        "herculens==0.3.0 jax<0.9 six astropy matplotlib optax numpyro",
    ),
    "PyAutoLens": ("time_autolens.py", "autolens==2026.12.3.1 numba"),
}
# Keeping freed memory speeds JAX up by as much as four times, so every code gets it.
SETTINGS = {
    "MALLOC_MMAP_THRESHOLD_": "2000000000",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "MALLOC_ARENA_MAX": "1",
}


def results(*command, **environment):
    with tempfile.TemporaryDirectory() as folder:  # PyAutoLens writes where it runs
        environment |= SETTINGS | {"PYTHONPATH": str(HERE)}
        done = subprocess.run(
            command,
            cwd=folder,
            env=os.environ | environment,
            capture_output=True,
            text=True,
            check=False,
        )
    print(*re.findall("RESULT .*", done.stdout), sep="\n", file=sys.stderr, flush=True)
    if done.returncode:
        sys.exit(done.stderr)
    return [json.loads(line[7:]) for line in done.stdout.splitlines() if line.startswith("RESULT ")]


def main(workloads="DPXE"):
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    ours, rivals = [sys.executable, HERE / "time_ours.py"], {}
    if "E" in workloads:
        with tempfile.TemporaryDirectory() as cache:
            cached = {"NUMBA_CACHE_DIR": cache, "PYTENSOR_FLAGS": f"base_compiledir={cache}"}
            cold = results(*ours, "E", **cached)
            timed = results(*ours, workloads, **cached)
        timed += [result | {"cache": "empty"} for result in cold]
    else:
        timed = results(*ours, workloads)
    for peer, (script, packages) in PEERS.items():
        uv = [
            "uv",
            "run",
            "--quiet",
            "--isolated",
            "--no-project",
            *(f"--with={p}" for p in packages.split()),
        ]
        for result in results(*uv, "python", HERE / "peers" / script, workloads, peer.lower()):
            rivals.setdefault(result["workload"], []).append((result["ms"], peer))
    for result in timed:
        workload, ms = result.pop("workload"), result.pop("ms")
        theirs, peer = min(rivals[workload])
        print(f"| {workload} | {ms:.3g} | {peer} {theirs:.3g} | {theirs / ms:.1f} |", result or "")


if __name__ == "__main__":
    main(*sys.argv[1:])
