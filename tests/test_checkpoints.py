import pickle

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from conftest import QUICK_FIT, build_lens_model, simulate_ring
from hypothesis import given
from hypothesis import strategies as st

import pymc_lensing as pl
from pymc_lensing.data.writing import write_file_atomically
from pymc_lensing.sampling.checkpoint import (
    DamagedCheckpointError,
    read_checkpoint,
    write_checkpoint,
)
from pymc_lensing.sampling.optimisation import Mode
from pymc_lensing.sampling.smc import tempering

VALUE = [Mode(np.arange(3.0), np.eye(3), -np.inf), (np.int64(2), None, "text", True, 2**70)]


def test_a_checkpoint_keeps_values_and_types(tmp_path):
    write_checkpoint(tmp_path / "a.npz", VALUE)
    assert repr(read_checkpoint(tmp_path / "a.npz")) == repr(VALUE)


@given(st.floats(0, 0.999), st.booleans())
def test_a_damaged_checkpoint_is_never_misread(tmp_path_factory, fraction, is_truncated):
    path = tmp_path_factory.mktemp("checkpoint") / "a.npz"
    write_checkpoint(path, VALUE)
    content = bytearray(path.read_bytes())
    index = int(fraction * len(content))
    content[index] ^= 0xFF
    path.write_bytes(content[:index] if is_truncated else content)
    try:
        assert repr(read_checkpoint(path)) == repr(VALUE)
    except DamagedCheckpointError as error:
        assert "a.npz" in str(error)


def test_a_pickle_is_not_loaded(tmp_path):
    class Marker:
        def __reduce__(self):
            return type(tmp_path).mkdir, (tmp_path / "marker",)

    (tmp_path / "a.npz").write_bytes(pickle.dumps(Marker()))
    np.savez(tmp_path / "b.npz", structure=np.array(Marker(), object))
    for name in ("a.npz", "b.npz"):
        with pytest.raises(DamagedCheckpointError):
            read_checkpoint(tmp_path / name)
    assert not (tmp_path / "marker").exists()


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (file := tmp_path / "summary.json").write_text("old")
    with pytest.raises(KeyboardInterrupt), write_file_atomically(file) as partial:
        partial.write_text("ne")
        raise KeyboardInterrupt
    assert [(path, path.read_text()) for path in tmp_path.iterdir()] == [(file, "old")]


def test_a_stopped_fit_resumes_unless_anything_changed(tmp_path, monkeypatch):
    runs, temper = [], tempering.run_smc

    def sample(width=1.0, value=0.3, stop=None, **options):
        def count_runs(*arguments, **keywords):
            if len(runs) == stop:
                raise KeyboardInterrupt
            runs.append(None)
            return temper(*arguments, **keywords)

        runs.clear()
        monkeypatch.setattr(tempering, "run_smc", count_runs)
        with pm.Model():
            pm.Normal("y", pm.Normal("mean", 0, width), observed=[value])
            return pl.sample(draws=100, cores=1, random_seed=1, progressbar=False, **options)

    expected = sample()["posterior"]
    with pytest.raises(KeyboardInterrupt):
        sample(stop=5, checkpoint=tmp_path)
    [directory] = tmp_path.iterdir()
    for changed in ({"width": 1.001}, {"value": 0.301}):
        sample(checkpoint=tmp_path, **changed)
        assert len(runs) == 8
    for expected_run_count in (4, 0):  # the checkpoints outlive the call
        xr.testing.assert_equal(sample(checkpoint=tmp_path)["posterior"], expected)
        assert len(runs) == expected_run_count
    (directory / "sampling-2.npz").write_bytes(b"damaged")
    xr.testing.assert_equal(sample(checkpoint=tmp_path)["posterior"], expected)
    assert len(runs) == 4


def test_an_adapted_model_finds_its_checkpoints(tmp_path, monkeypatch):
    model = build_lens_model(simulate_ring())
    options = {
        "draws": 100,
        "random_seed": 1,
        "progressbar": False,
        "checkpoint": tmp_path,
        **QUICK_FIT,
    }
    expected = pl.sample(model, **options)["posterior"]
    monkeypatch.setattr(tempering, "run_smc", None)
    for resumed in (model, build_lens_model(simulate_ring())):
        xr.testing.assert_equal(pl.sample(resumed, **options)["posterior"], expected)
    assert len(list(tmp_path.iterdir())) == 1
