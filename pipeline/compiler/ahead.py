"""Builds that start in the background, so that they are in the cache when they are wanted."""

import functools
import os
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor

NICENESS = 10  # on Linux it is a thread's own, and passes to the compilers that it starts


@functools.cache
def _pool() -> ThreadPoolExecutor:
    cores = len(os.sched_getaffinity(0))
    return ThreadPoolExecutor(cores, initializer=os.nice, initargs=(NICENESS,))


@functools.cache
def build_ahead(build: Callable[..., object], *arguments: Hashable) -> None:
    """Once, and in the order of asking. If it fails, whoever wants the build meets that again."""
    _pool().submit(build, *arguments)
