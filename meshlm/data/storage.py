"""The cache folder: entries that are built once and are never seen half made."""

import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import filelock

from meshlm.errors import UserError

logger = logging.getLogger(__name__)

# Part of every key. Raise it when the same files, options and vocabulary would give another entry.
FORMAT_VERSION = 1

_MANIFEST = "manifest.json"


def cache_dir() -> Path:
    """Returns the root of meshlm's caches: $MESHLM_CACHE_DIR, or else ~/.cache/meshlm."""
    return Path(os.environ.get("MESHLM_CACHE_DIR") or "~/.cache/meshlm").expanduser()


def digest(value: object) -> str:
    """Returns a hash of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def cached_folder(kind: str, key: object, build: Callable[[Path], object]) -> Path:
    """Returns the cache's folder for a JSON `key`, after calling `build` to fill it if it is not whole.

    An entry exists once its manifest does. That is written last and lists the size of every file.
    """
    folder = cache_dir() / kind / digest([FORMAT_VERSION, key])
    if _is_whole(folder):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_suffix(".lock")):
            if not _is_whole(folder):  # Another process may have built it while this one waited.
                _rebuild(folder, build)
    except OSError as error:
        raise UserError(
            f"Cannot build the cache in {folder.parent}: {error}. "
            "Set MESHLM_CACHE_DIR to a folder that is writable and has room."
        ) from None
    return folder


def _rebuild(folder: Path, build: Callable[[Path], object]) -> None:
    if folder.exists():
        logger.warning("The cache entry %s is incomplete; building it again.", folder)
        shutil.rmtree(folder)
    folder.mkdir()
    try:
        build(folder)
        sizes = {}
        for path in folder.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())  # Or a power cut could keep the manifest and lose the data.
            sizes[path.name] = path.stat().st_size
        (folder / _MANIFEST).write_text(json.dumps(sizes))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / _MANIFEST).read_text())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def file_digest(path: str) -> str:
    """Returns a hash of a file's content, without reading a file that was hashed before and is unchanged."""

    def compute() -> str:
        try:
            with open(path, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None

    status = os.stat(path)
    # A second write within one tick of the file system's clock would leave the times as they are.
    tick = 0.05 if status.st_ctime_ns % 10**9 else 2.0
    if abs(time.time() - status.st_ctime) < tick:
        return compute()
    key = [os.path.realpath(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    folder = cached_folder("digests", key, lambda folder: (folder / "sha256").write_text(compute()))
    return (folder / "sha256").read_text()
