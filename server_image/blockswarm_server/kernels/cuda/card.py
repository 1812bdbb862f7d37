"""The facts about a GPU that tiles and grids are sized by."""

from dataclasses import dataclass
from functools import cache

import torch


@dataclass(frozen=True)
class Card:
    capability: int  # 90 for sm_90
    multiprocessors: int

    @property
    def programs(self) -> int:
        """How many programs a memory-bound kernel needs, to keep enough loads in flight."""
        return 4 * self.multiprocessors

    def has_tensor_cores(self, dtype: torch.dtype) -> bool:
        """Without them Triton unrolls a product into scalar code, which calls for small tiles."""
        return self.capability >= 80 and dtype != torch.float32


@cache
def card_of(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    return Card(10 * properties.major + properties.minor, properties.multi_processor_count)
