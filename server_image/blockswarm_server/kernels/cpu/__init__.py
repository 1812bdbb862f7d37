"""The kernels for CPUs: written in Python, compiled by LLVM for the host, and called by torch's dispatcher.

The kernels are `linear` and `experts` over `panels` and `twelve`, `attention` over `flash`, and `lora`. They are
written in `ir` and `vectors`; `machine` compiles them, `op` hands them to torch, and `crew` shares a small batch among
threads. A variant is compiled whole on its first call.
"""

from blockswarm_server.kernels.cpu.attention import attend
from blockswarm_server.kernels.cpu.experts import group
from blockswarm_server.kernels.cpu.linear import Packed as pack
from blockswarm_server.kernels.cpu.lora import adapt

__all__ = ["adapt", "attend", "group", "pack"]
