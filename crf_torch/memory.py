"""Refuses, before it is allocated, what would not fit in memory."""

from pathlib import Path

import psutil
import torch

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def require_memory(needed: int, device: torch.device, what: str, mend: str) -> None:
    available = available_memory(device)
    if needed > available:
        raise MemoryError(
            f"{what} would need about {format_bytes(needed)}, but {format_bytes(available)} of "
            f"{'GPU ' if device.type == 'cuda' else ''}memory is available; {mend}"
        )


def available_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    bounds = [psutil.virtual_memory().available]
    for path in filter(Path.is_file, map(Path, _CONTAINER_LIMITS)):
        if (limit := path.read_text().strip()).isdigit():
            bounds.append(int(limit))
    return min(bounds)


def format_bytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
