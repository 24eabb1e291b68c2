"""The record of which files in an output directory are ours, and of which data."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from pymc_lensing.data.writing import write_file_atomically

MANIFEST_NAME = ".pymc-lensing.json"


class Origin(NamedTuple):
    input_digest: str
    settings: str = ""  # those that shape this file alone


def compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Manifest:
    """For each file's name, the origin of each content that was written there, by checksum."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        try:
            stored = json.loads((directory / MANIFEST_NAME).read_bytes())
            self._origins = {
                name: {checksum: Origin(*origin) for checksum, origin in contents.items()}
                for name, contents in stored.items()
            }
        except FileNotFoundError, ValueError, TypeError, AttributeError:
            self._origins = {}  # every file then counts as the user's

    def __contains__(self, name: str) -> bool:
        return name in self._origins

    def find_origin(self, name: str) -> Origin | None:
        """Return the file's origin, or None if its content is not one that was written."""
        return self._origins.get(name, {}).get(compute_checksum(self._directory / name))

    def list_input_digests(self, name: str) -> list[str]:
        """Return the digests under which `name` was written, whatever the file holds now."""
        return [origin.input_digest for origin in self._origins.get(name, {}).values()]

    def add_files(self, origins: dict[str, Origin], staging_directory: Path) -> None:
        """Record staged files beside those that they will replace, so a kill leaves both known."""
        for name, origin in origins.items():
            known = {}
            if (path := self._directory / name).is_file() and (old := self.find_origin(name)):
                known[compute_checksum(path)] = old
            self._origins[name] = known | {compute_checksum(staging_directory / name): origin}
        with write_file_atomically(self._directory / MANIFEST_NAME) as file:
            file.write_text(json.dumps(self._origins, indent=1), encoding="utf-8")
