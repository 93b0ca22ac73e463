"""Pins (page-locks) host memory. A GPU fetches pinned memory by itself, while other copies block the driver."""

import ctypes
import functools
import mmap
import sys
from collections.abc import Callable

import numpy as np

_PORTABLE = 1  # CU_MEMHOSTREGISTER_PORTABLE


class Pages(mmap.mmap):
    """Page-aligned memory. TensorFlow uses an array in it directly, whereas it would copy an unaligned one."""

    _unpin: Callable[[], object] | None = None

    def pin(self, gpu: int) -> None:
        """Pins the pages for as long as they live. If the driver refuses, copies from them are only slower."""
        address = ctypes.c_void_p(np.frombuffer(self, np.uint8).ctypes.data)
        if _call(gpu, "cuMemHostRegister_v2", address, ctypes.c_size_t(len(self)), _PORTABLE):
            self._unpin = functools.partial(_call, gpu, "cuMemHostUnregister", address)

    def __del__(self) -> None:
        if self._unpin and not sys.is_finalizing():
            self._unpin()


def copy_to_pages(array: np.ndarray, gpu: int | None) -> np.ndarray:
    """Returns a copy in pages of its own, which are pinned if there is a `gpu`."""
    pages = Pages(-1, array.nbytes, mmap.MAP_PRIVATE)
    copy = np.ndarray(array.shape, array.dtype, pages)
    copy[...] = array
    if gpu is not None:
        pages.pin(gpu)
    return copy


def _call(gpu: int, function: str, *arguments: object) -> bool:
    """Calls a CUDA driver function in TensorFlow's context, from any thread, and returns whether it succeeded."""
    driver, context = _context(gpu)
    before = ctypes.c_void_p()
    driver.cuCtxGetCurrent(ctypes.byref(before))
    driver.cuCtxSetCurrent(context)
    status = driver[function](*arguments)
    driver.cuCtxSetCurrent(before)
    return status == 0


@functools.cache
def _context(ordinal: int) -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    """Returns the driver, and the primary context of a GPU, which is the one that TensorFlow uses."""
    driver = ctypes.CDLL("libcuda.so.1")
    device = ctypes.c_int()
    context = ctypes.c_void_p()
    driver.cuDeviceGet(ctypes.byref(device), ordinal)
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    return driver, context
