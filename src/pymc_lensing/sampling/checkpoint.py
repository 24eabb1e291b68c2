"""Checkpoint files: arrays and JSON in a zip archive. Reading one runs no code."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from pymc_lensing.data.records import Record
from pymc_lensing.data.writing import write_file_atomically


class DamagedCheckpointError(ValueError):
    """The file is not a whole checkpoint."""


def _encode(value: Any, arrays: list[Any]) -> Any:
    """Return `value` as JSON, in which each array is an index into `arrays`."""
    match value:
        case np.ndarray() | np.generic():
            arrays.append(value)
            return {"array" if isinstance(value, np.ndarray) else "scalar": len(arrays) - 1}
        case None | str() | int() | float():
            return value
        case list():
            return [_encode(item, arrays) for item in value]
        case tuple():
            return {"tuple": _encode(list(value), arrays)}
        case Record():
            fields = {name: _encode(item, arrays) for name, item in vars(value).items()}
            return {"record": type(value).__name__, "fields": fields}
    raise TypeError(f"a checkpoint cannot hold a {type(value).__name__}: derive it from Record")


def _decode(value: Any, archive: Any) -> Any:
    match value:
        case list():
            return [_decode(item, archive) for item in value]
        case {"array": index}:
            return archive[f"arr_{index}"]
        case {"scalar": index}:
            return archive[f"arr_{index}"][()]
        case {"tuple": items}:
            return tuple(_decode(items, archive))
        case {"record": name, "fields": fields}:
            record = object.__new__(Record.subclasses[name])
            vars(record).update({key: _decode(item, archive) for key, item in fields.items()})
            return record
    return value


def write_checkpoint(path: Path, value: Any) -> None:
    """Save numbers, text, arrays and Records, nested in lists and tuples."""
    arrays: list[Any] = []
    structure = json.dumps(_encode(value, arrays)).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_file_atomically(path) as partial, partial.open("wb") as file:
        np.savez(file, *arrays, structure=np.frombuffer(structure, np.uint8), allow_pickle=False)


def read_checkpoint(path: Path) -> Any:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            if damaged_member := archive.zip.testzip():
                raise ValueError(f"the checksum of {damaged_member} is wrong")
            return _decode(json.loads(archive["structure"].tobytes()), archive)
    except Exception as error:  # zipfile and NumPy raise many types, by where the damage lies
        raise DamagedCheckpointError(f"{path}: {error}") from error
