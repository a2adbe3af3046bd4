"""Recognising that a device has run out of memory, and reusing the host's."""

import ctypes
import platform


def is_out_of_memory(error: BaseException) -> bool:
    """Triton, cuBLAS, cuDNN and the CPU's allocator each report it as a plain RuntimeError."""
    signs = ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED", "can't allocate memory")
    return type(error).__name__.endswith("MemoryError") or any(sign in str(error) for sign in signs)


def reuse_freed_memory(most_bytes: int) -> None:
    """glibc hands each large tensor or image back to the kernel, and the next pays for every page again."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(m_mmap_max, 0)
        libc.mallopt(m_trim_threshold, most_bytes)
