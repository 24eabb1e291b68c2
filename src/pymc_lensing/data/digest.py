"""The digest that decides whether a result, a checkpoint or a search is reused."""

import hashlib
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from typing import Any

import numpy as np
from astropy.wcs import WCS


def _encode(value: Any) -> Iterator[bytes]:
    """Yield bytes that identify `value`. An object is identified by all of its attributes."""
    match value:
        case None | str() | int() | float() | np.generic():
            yield ascii(value).encode()
        case np.ndarray():
            yield f"{value.dtype}{value.shape}".encode()
            yield value.tobytes()
        case WCS():
            yield value.to_header_string(relax=True).encode()
        case Mapping():
            yield from _encode(list(value.items()))
        case list() | tuple():
            yield b"["
            for item in value:
                yield from _encode(item)
                yield b","
            yield b"]"
        case _:
            yield from _encode(vars(value))


def compute_digest(*values: Any) -> str:
    """Return the SHA-256 digest of `values` and of this package's version."""
    digest = hashlib.sha256()
    for chunk in _encode([version("pymc-lensing"), *values]):
        digest.update(chunk)
    return digest.hexdigest()
