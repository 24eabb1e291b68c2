"""An output directory in which nothing is half written, and nothing is replaced unasked."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import xarray as xr

from pymc_lensing.data.writing import PARTIAL_FILE_PATTERN
from pymc_lensing.pipeline.locking import check_is_writable
from pymc_lensing.pipeline.manifest import Manifest, Origin
from pymc_lensing.pipeline.options import LENS_MODELS

CHECKPOINT_DIRECTORY_NAME = ".stages"
REPORT_NAMES = ("summary.json", "report.html")
INSPECTION_NAMES = ("inspection.json", "inspection.html", "inspection.png")
_EXPORT_NAMES = (
    "maps.fits", "parameters.csv", "parameters.tex", "members.csv",
    "coolest.json", "coolest_image.fits", "coolest_noise.fits", "coolest_psf.fits",
)  # fmt: skip


def list_model_files(model: str, has_members: bool = True) -> list[str]:
    exports = (name for name in _EXPORT_NAMES if has_members or name != "members.csv")
    return [f"{model}.nc", *(f"{model}/{name}" for name in exports)]


class OutputDirectory:
    """The files of one command. The caller holds the directory's lock.

    planned: the origin of each file that the command will write, by its relative path.
    """

    def __init__(self, path: Path, planned: Mapping[str, Origin], overwrite: bool) -> None:
        self.path, self._planned, self._overwrite = path, planned, overwrite
        self.input_digest = next(iter(planned.values())).input_digest
        self._work_directory = path / CHECKPOINT_DIRECTORY_NAME / self.input_digest[:20]
        self._manifest = Manifest(path)
        self._is_fit = not set(planned) <= set(INSPECTION_NAMES)
        self._origins: dict[str, Origin | None] = {}  # of existing files; None if not ours
        self._damaged: list[str] = []
        self._find_origins()
        self._stale = [name for name in self._origins if self._is_stale(name)]
        self._conflicts = [
            name
            for name, origin in self._origins.items()
            if (origin is None and name in planned)
            or (name in self._stale and name not in INSPECTION_NAMES)
        ]
        self._check_paths()
        if self._conflicts and not overwrite:
            self._refuse(self._conflicts[0])

    def _read_result_origin(self, name: str) -> Origin | None:
        """Return the origin that a result states, for one that the manifest does not list."""
        try:
            attributes = xr.load_datatree(self.path / name, engine="h5netcdf").attrs
        except Exception:  # noqa: BLE001 - HDF5 raises many types, by where the damage lies
            self._damaged.append(name)
            return None
        if "recipe" not in attributes:
            return None
        return Origin(str(attributes["recipe"]), str(attributes.get("model_settings", "")))

    def _find_origins(self) -> None:
        unlisted_origin = None
        for model in LENS_MODELS if self._is_fit else ():
            result_name, *export_names = list_model_files(model)
            origin = None
            if (self.path / result_name).is_file():
                if result_name in self._manifest:
                    self._origins[result_name] = self._manifest.find_origin(result_name)
                    self._damaged += [result_name] if not self._origins[result_name] else []
                else:
                    origin = self._origins[result_name] = self._read_result_origin(result_name)
            self._add_origins(export_names, origin)
            unlisted_origin = unlisted_origin or origin
        self._add_origins(REPORT_NAMES if self._is_fit else (), unlisted_origin)
        self._add_origins(INSPECTION_NAMES, None)

    def _add_origins(
        self, names: list[str] | tuple[str, ...], result_origin: Origin | None
    ) -> None:
        """A file that the manifest does not list is ours only beside a result of other data."""
        is_other_data = result_origin and result_origin.input_digest != self.input_digest
        for name in names:
            if (self.path / name).is_file():
                unlisted_origin = result_origin if is_other_data else None
                is_listed = name in self._manifest
                self._origins[name] = (
                    self._manifest.find_origin(name) if is_listed else unlisted_origin
                )

    def _is_stale(self, name: str) -> bool:
        if (origin := self._origins[name]) is None:
            digests = self._manifest.list_input_digests(name) if name in self._damaged else []
            return bool(digests) and self.input_digest not in digests
        return origin.input_digest != self.input_digest or origin != self._planned.get(name, origin)

    def _check_paths(self) -> None:
        for path in (self.path / name for name in self._planned):
            if path.is_dir():
                raise IsADirectoryError(f"{path} is a directory, where a file must be written")
        for directory in {(self.path / name).parent for name in self._planned}:
            if directory.exists(follow_symlinks=False):
                check_is_writable(directory)

    def _refuse(self, name: str) -> None:
        if name in self._damaged:
            cause = "is damaged, or was changed since it was written: delete it to fit it again"
        elif name in self._stale:
            cause = (
                "was made from other data or settings, or by another version: choose another --out"
            )
        else:
            cause = "is not as pymc-lensing wrote it, and would be replaced: move it"
        raise FileExistsError(f"{self.path / name} {cause}, or pass --overwrite")

    def get_checkpoint_directory(self, model: str) -> Path:
        return self._work_directory / model

    def load_result(self, model: str) -> xr.DataTree | None:
        """Return the finished fit of `model` to these data, if there is one."""
        name = f"{model}.nc"
        if self._origins.get(name) != self._planned[name]:
            return None
        return xr.load_datatree(self.path / name, engine="h5netcdf")

    def write_result(self, model: str, idata: xr.DataTree, staging_directory: Path) -> None:
        name = f"{model}.nc"
        if self._origins.get(name) != (origin := self._planned[name]):
            idata.attrs.update(recipe=origin.input_digest, model_settings=origin.settings)
            # HDF5 writes to memory, because a write error of its own ends in a segmentation fault.
            (staging_directory / name).write_bytes(idata.to_netcdf(engine="h5netcdf"))

    def save_result(self, model: str, idata: xr.DataTree) -> None:
        """Save a fit at once, unless it would replace a file: that waits until all have succeeded."""
        if not self._conflicts:
            with self.stage_files(is_last=False) as staging_directory:
                self.write_result(model, idata, staging_directory)

    @contextmanager
    def stage_files(self, is_last: bool = True) -> Iterator[Path]:
        """Yield a directory to write to. Its files take their places only if the block succeeds."""
        staging_directory = self._work_directory / "staging"
        shutil.rmtree(staging_directory, ignore_errors=True)
        try:
            staging_directory.mkdir(parents=True)
            yield staging_directory
            self._publish(staging_directory, is_last)
        except OSError as error:
            cause = error.strerror or error
            advice = " Repeat the command to resume from its checkpoints." if self._is_fit else ""
            raise OSError(f"cannot write to {self.path}: {cause}.{advice}") from None
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
            with suppress(OSError):  # they hold checkpoints
                self._work_directory.rmdir()
                self._work_directory.parent.rmdir()

    def _publish(self, staging_directory: Path, is_last: bool) -> None:
        staged = {
            name: origin
            for name, origin in self._planned.items()
            if (staging_directory / name).exists()
        }
        self._manifest.add_files(staged, staging_directory)
        for name, origin in staged.items():
            (self.path / name).parent.mkdir(exist_ok=True)
            shutil.move(staging_directory / name, self.path / name)
            self._origins[name] = origin
        for name in staged:
            if name.endswith(".nc"):
                shutil.rmtree(self.get_checkpoint_directory(Path(name).stem), ignore_errors=True)
        for path in self.path.glob(PARTIAL_FILE_PATTERN):
            path.unlink()
        if is_last and self._overwrite and self._is_fit:
            self._remove_other_data(set(self._stale) - staged.keys())

    def _remove_other_data(self, names: set[str]) -> None:
        # Results go last, since they identify the other files if no manifest does.
        for name in sorted(names, key=lambda name: name.endswith(".nc")):
            (self.path / name).unlink(missing_ok=True)
            if "/" in name:
                with suppress(OSError):  # it holds more files
                    (self.path / name).parent.rmdir()
        for directory in self._work_directory.parent.iterdir():
            if directory != self._work_directory:
                shutil.rmtree(directory, ignore_errors=True)
