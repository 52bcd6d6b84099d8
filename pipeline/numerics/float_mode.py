"""A thread's floating-point mode: how it rounds, and whether it flushes subnormals.

Any code may change it for good, as a library linked with -ffast-math does when it is loaded. That
kernel goes on running in the mode it chose, and the judge and the other kernels in theirs.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_libm = ctypes.CDLL(None)  # Python is linked with it
_DEFAULT = ctypes.c_void_p(-1)  # FE_DFL_ENV
_Mode = ctypes.c_uint64 * 8  # room for any processor's fenv_t


def reset_float_mode() -> None:
    _libm.fesetenv(_DEFAULT)


@contextmanager
def default_float_mode() -> Iterator[None]:
    _libm.fegetenv(before := _Mode())
    reset_float_mode()
    try:
        yield
    finally:
        _libm.fesetenv(before)


def remember_float_mode(backend: object) -> None:
    """As its code has just left it."""
    _libm.fegetenv(mode := _Mode())
    with suppress(TypeError):  # one without a __dict__ starts from the default each time
        vars(backend)["_float_mode"] = mode


@contextmanager
def own_float_mode(backend: object) -> Iterator[None]:
    with default_float_mode():
        _libm.fesetenv(getattr(backend, "_float_mode", _DEFAULT))
        yield
        remember_float_mode(backend)
