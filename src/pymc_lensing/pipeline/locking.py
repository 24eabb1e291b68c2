"""One command at a time in an output directory. It imports little, so a refusal is instant."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

from filelock import FileLock, Timeout

LOCK_NAME = ".pymc-lensing.lock"


def check_is_writable(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with TemporaryFile(dir=directory, buffering=0) as file:
            file.write(bytes(4096))
    except OSError as error:
        raise OSError(f"cannot write to the directory {directory}: {error.strerror}") from None


@contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`. The system releases the lock if the process is killed.

    Directories that it created are removed again if nothing was written to them.
    """
    created = [path for path in (directory, *directory.parents) if not path.exists()]
    check_is_writable(directory)
    lock = FileLock(directory / LOCK_NAME, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise BlockingIOError(
            f"{directory} is in use by another pymc-lensing command: wait for it to end, "
            "or choose another --out"
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):
            if created and [path.name for path in directory.iterdir()] == [LOCK_NAME]:
                (directory / LOCK_NAME).unlink()
                for path in created:
                    path.rmdir()
        lock.release()
