"""Tells, without reading a tensor, that nothing has written to it.

A tensor's version counter misses a write through `.data` or NumPy. Copy-on-write storage does not: torch clears its
mark before it hands out any pointer that could write. With no second owner left, that costs no copy.
"""

import torch
from torch import Tensor


class WriteWatch:
    def __init__(self) -> None:
        self._watched: dict[str, Tensor] = {}

    def watch(self, key: str, tensor: Tensor) -> None:
        """Its memory must be new to the caller, since a pointer that was handed out earlier goes unnoticed."""
        if tensor.is_cpu or tensor.is_cuda:
            torch._lazy_clone(tensor)  # marks the storage; the clone itself is not needed
            self._watched[key] = tensor.detach()

    def is_untouched(self, key: str, tensor: Tensor) -> bool:
        """False means only that it may have changed, or that another tensor has taken its place."""
        watched = self._watched.get(key)
        if watched is None or watched.device != tensor.device or watched.dtype != tensor.dtype:
            untouched = False
        else:
            untouched = tensor.is_set_to(watched) and torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]
        if not untouched:
            self._watched.pop(key, None)
        return untouched
