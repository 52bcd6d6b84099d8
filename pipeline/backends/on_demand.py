"""A library whose GPU kernels are compiled when a plan first needs them."""

import ctypes
import os
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ctypes import byref

from pipeline.backends import abi
from pipeline.backends.abi import CText
from pipeline.backends.base import require_known_activation
from pipeline.backends.library import LibraryBackend, LibraryPlan, require_ok
from pipeline.compiler.ahead import build_ahead
from pipeline.compiler.cache import Built, build_code_object
from pipeline.errors import Unsupported
from pipeline.files import cache_folder, write_text
from pipeline.identity import short_hash
from pipeline.problem import Problem

SOURCES_BYTES = 1 << 16


class OnDemandBackend(LibraryBackend):
    """For a library that exports gemm_missing_sources and gemm_load_code."""

    def __init__(
        self,
        library: ctypes.CDLL,
        options: Mapping[str, object],
        arch: str,
        flags: Sequence[str] = (),
    ) -> None:
        super().__init__(library, options)
        self._arch, self._flags = arch, flags

    def missing_sources(self, problem: Problem, variant: str) -> list[str]:
        require_known_activation(self, problem)
        struct, reply = abi.c_problem(problem), CText.empty(SOURCES_BYTES)
        arguments = (byref(struct), self._options, variant.encode(), reply)
        require_ok(self._library.gemm_missing_sources(*arguments), reply)
        return [f"{source}\n" for source in reply.read().split("\n\n") if source]

    def compile_source(self, source: str) -> Built:
        """Needs no GPU. Raises BuildFailed."""
        path = cache_folder() / "sources-v1" / f"{short_hash(source)}.cu"
        if not path.exists():
            write_text(path, source)
        return build_code_object(path, self._arch, flags=self._flags)

    def compile_variants(self, problem: Problem, variants: list[str]) -> None:
        """Side by side. A variant that does not fit is left for `plan` to refuse."""
        sources: dict[str, None] = {}
        for variant in variants:
            with suppress(Unsupported):
                sources |= dict.fromkeys(self.missing_sources(problem, variant))
        self._load(sources)

    def compile_ahead(self, problem: Problem, variants: list[str]) -> None:
        for variant in variants:
            for source in self.missing_sources(problem, variant):
                build_ahead(self.compile_source, source)

    def own_plan(self, problem: Problem, variant: str) -> LibraryPlan:
        self._load(self.missing_sources(problem, variant))
        return super().own_plan(problem, variant)

    def _load(self, sources: Collection[str]) -> None:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for source, built in zip(sources, pool.map(self.compile_source, sources), strict=True):
                reply = CText.empty()
                status = self._library.gemm_load_code(source.encode(), bytes(built.path), reply)
                require_ok(status, reply)
