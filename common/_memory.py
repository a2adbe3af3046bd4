"""Recognise out-of-memory errors, and make the process reuse the memory that it frees."""

import ctypes
import platform


def is_out_of_memory(error: BaseException) -> bool:
    """Triton, cuBLAS, cuDNN and the CPU's allocator each report it as a plain RuntimeError."""
    signs = ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED", "can't allocate memory")
    return type(error).__name__.endswith("MemoryError") or any(sign in str(error) for sign in signs)


def reuse_freed_memory(max_bytes: int) -> None:
    """By default glibc returns each large block to the kernel, so the next one page-faults all over again."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(m_mmap_max, 0)
        libc.mallopt(m_trim_threshold, max_bytes)
