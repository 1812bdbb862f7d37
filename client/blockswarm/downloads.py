"""What the hub's client leaves undone: it tells nobody its progress, trusts its cache, and keeps what a kill left."""

import hashlib
import os
import re
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import get_cached_repo_tree, hf_hub_download
from huggingface_hub.errors import CachedRepoTreeNotFoundError
from huggingface_hub.utils import tqdm

ABANDONED_SECONDS = 600.0  # without a write; the cache is shared, so a newer part may be another process's
TRUSTED_SECONDS = 7 * 86400.0  # after a file's hash was checked, unless it is written to


def download(repository: str, snapshot: Path, file: str, on_progress: Callable[[int, int], None]) -> None:
    """Adds a file to a snapshot of the cache. `on_progress` gets the bytes that have come, and their total."""
    furthest = 0  # Xet has two bars, one for the network and one for the disk

    class Bar(tqdm):
        def __init__(self, *, total: int | None, **options: Any) -> None:
            super().__init__(total=total, **options)
            self._done, self._size = 0, total or 0  # a bar that is not drawn does not count
            on_progress(0, self._size)

        def update(self, n: float | None = 1) -> None:
            nonlocal furthest
            super().update(n)
            self._done += int(n or 0)
            furthest = max(furthest, self._done)
            on_progress(furthest, self._size)

    for part in snapshot.parent.with_name("blobs").glob("*.incomplete"):
        with suppress(OSError):
            if time.time() - part.stat().st_mtime > ABANDONED_SECONDS:
                part.unlink()
    hf_hub_download(repository, file, revision=snapshot.name, tqdm_class=Bar)


def drop_damaged(repository: str, snapshot: Path, wanted: Collection[str]) -> list[str]:
    """Deletes and names the cached files whose size is not the one that the hub listed, and wanted ones not intact."""
    try:
        sizes = {file.path: file.size for file in get_cached_repo_tree(repository, revision=snapshot.name)}
    except CachedRepoTreeNotFoundError:
        sizes = {}

    def is_damaged(name: str) -> bool:
        path = snapshot / name
        return (name in sizes and path.stat().st_size != sizes[name]) or (name in wanted and not is_intact(path))

    damaged = [name for name in sorted({*sizes, *wanted}) if (snapshot / name).exists() and is_damaged(name)]
    for name in damaged:
        (snapshot / name).resolve().unlink(missing_ok=True)
    return damaged


def is_intact(path: Path) -> bool:
    """Whether a snapshot's file has the SHA-256 that its blob is named by, as every large one is.

    Hashing takes about as long as loading, so a note in the cache spares later starts. Any write voids the note, and it
    expires, for the sake of a disk that fails silently.
    """
    blob = path.parent / path.readlink() if path.is_symlink() else path
    if not re.fullmatch("[0-9a-f]{64}", blob.name):
        return True
    note, status = blob.parent.parent / ".verified" / blob.name, blob.stat()
    version = f"{status.st_size} {status.st_mtime_ns}".encode()
    with suppress(OSError):
        if note.read_bytes() == version and time.time() - note.stat().st_mtime < TRUSTED_SECONDS:
            return True
    with blob.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != blob.name:
            return False
        with suppress(OSError):  # a cache may be read-only
            os.fsync(file.fileno())  # or the note could outlive a power cut that the file does not
            note.parent.mkdir(exist_ok=True)
            note.write_bytes(version)
    return True
