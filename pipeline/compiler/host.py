"""The C and C++ compilers."""

import os
import re
from dataclasses import replace

from pipeline.compiler.toolchain import Toolchain, find_program

# Without it gcc has all libraries in a process share the first one's inline and static variables,
# so that new/gemm.cpp would run with the tables of old/gemm.cpp. clang needs and takes no flag.
OWN_STATICS = "-fno-gnu-unique"


def _toolchain(variable: str, usual: list[str | None], language: str, standard: str) -> Toolchain:
    chosen = os.environ.get(variable)
    program = find_program(
        [chosen] if chosen else usual,
        f"no {language} compiler was found: install gcc or clang, or set {variable}",
    )
    return Toolchain(
        program,
        compile_flags=("-O3", "-fPIC", "-pthread", f"-std={standard}"),
        link_flags=("-shared", "-pthread", "-lm"),
    )


def c_toolchain(arch: str) -> Toolchain:
    return _toolchain("CC", ["cc", "gcc", "clang"], "C", "gnu11")


def cpp_toolchain(arch: str) -> Toolchain:
    toolchain = _toolchain("CXX", ["c++", "g++", "clang++"], "C++", "gnu++17")
    is_gcc = re.search(r"\+\+.* \(.*\) \d", toolchain.version) and "clang" not in toolchain.version
    return replace(toolchain, gcc_flags=(OWN_STATICS,) if is_gcc else ())
