"""Large arrays are worked on in pieces, side by side: numpy releases the GIL."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from pipeline.numerics.float_mode import reset_float_mode

Piece = TypeVar("Piece")
Answer = TypeVar("Answer")


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0))), initializer=reset_float_mode)


def map_pieces(work: Callable[[Piece], Answer], pieces: Sequence[Piece]) -> list[Answer]:
    return list(map(work, pieces) if len(pieces) == 1 else _pool().map(work, pieces))


def single_threaded_blas() -> AbstractContextManager[object]:
    """For products within pieces. BLAS's own threads would spin on the cores that those need."""
    limit: AbstractContextManager[object] = _libraries().limit(limits=1, user_api="blas")
    return limit


_libraries = functools.cache(ThreadpoolController)  # finding them takes milliseconds


def slices(start: int, stop: int, step: int) -> list[slice]:
    step = max(step, 1)
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]
