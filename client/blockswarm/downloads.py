"""What the hub's client leaves undone: it tells nobody its progress, trusts its cache, and keeps what a kill left."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import get_cached_repo_tree, hf_hub_download
from huggingface_hub.errors import CachedRepoTreeNotFoundError
from huggingface_hub.utils import tqdm

ABANDONED_SECONDS = 600.0  # without a write; the cache is shared, so a newer part may be another process's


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


def drop_damaged(repository: str, snapshot: Path) -> list[str]:
    """Deletes and names the cached files whose size is not the one that the hub listed."""
    try:
        listed = get_cached_repo_tree(repository, revision=snapshot.name)
    except CachedRepoTreeNotFoundError:
        return []
    damaged = [
        file.path for file in listed if (path := snapshot / file.path).exists() and path.stat().st_size != file.size
    ]
    for name in damaged:
        (snapshot / name).resolve().unlink(missing_ok=True)
    return damaged
