"""Tunes the C library's allocator, if it is glibc's."""

import ctypes
import platform
from time import monotonic

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8
_USUAL_MMAP_MAX = 1 << 16
_ROOM_SECONDS = 1
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
if _GLIBC:
    _GLIBC.malloc.restype = ctypes.c_void_p
_kept_until, _has_waited = 0.0, False


def tune() -> None:
    """One heap for all threads, which keeps what is freed until `give_back`. Large blocks stay out of it."""
    if _GLIBC:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 2 << 20)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, -1)


def give_back() -> bool:
    """False if it has to wait, since room has just been made. It never waits twice in a row."""
    global _has_waited
    _has_waited = not _has_waited and monotonic() < _kept_until
    if _GLIBC and not _has_waited:
        _GLIBC.malloc_trim(0)
    return not _has_waited


def make_room(size: int) -> None:
    """Leave so many free bytes in the heap, with their pages in place.

    No other thread runs while Python copies a text, and getting fresh pages takes most of a long copy's time.
    Here the pages are got beforehand, by calls during which other threads do run.
    """
    global _kept_until
    if _GLIBC:
        _kept_until = monotonic() + _ROOM_SECONDS
        _GLIBC.mallopt(_M_MMAP_MAX, 0)
        block = ctypes.c_void_p(_GLIBC.malloc(ctypes.c_size_t(size)))
        _GLIBC.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)
        if block:
            ctypes.memset(block, 0, size)
            _GLIBC.free(block)
