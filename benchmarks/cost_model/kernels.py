"""The libraries and problems that the measuring and the fitting share."""

import ctypes
import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import yaml

from pipeline import CONF, KERNELS
from pipeline.backends.library import LibraryBackend
from pipeline.backends.on_demand import OnDemandBackend
from pipeline.compiler.cache import build_library
from pipeline.compiler.cuda import preload
from pipeline.problem import Dtype, Problem, Request, make_problem

ARCH = "sm_90a"
VENDOR = "cublaslt"  # starts the names of its variants among the measurements


@functools.cache
def library(folder: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(build_library(sorted((KERNELS / folder).glob("*.cu")), ARCH).path))


def hopper(**options: object) -> OnDemandBackend:
    return OnDemandBackend(library("hopper"), options, ARCH)


def cublaslt() -> LibraryBackend:
    preload("cublasLt")
    return LibraryBackend(library("cublaslt"), {"search": "heuristic", "workspace_mib": 64})


@functools.cache
def _dtype_fields(name: str) -> dict[str, Any]:
    return dict(yaml.safe_load((CONF / "dtype" / f"{name}.yaml").read_bytes()))


def problem_of(case: Mapping[str, Any]) -> Problem:
    """`case` holds fields of a Request, `dtype` among them."""
    dtype = _dtype_fields(case["dtype"]) | dict(case.get("dtype_overrides", ()))
    request = replace(Request(**case), groups=tuple(case.get("groups", ())))
    return make_problem(request, Dtype(**dtype))
