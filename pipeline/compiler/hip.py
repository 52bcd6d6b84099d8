"""The HIP compiler, and the ROCm installation behind it."""

import os
import re
from pathlib import Path

from pipeline.compiler.toolchain import SYSTEM_FOLDERS, Toolchain, find_program

# Our device code uses only the compiler's builtins, so any clang builds it, with or without ROCm.
DEVICE_ONLY = ("-c", "--cuda-device-only", "--no-gpu-bundle-output", "-nogpuinc", "-nogpulib")


class _HipToolchain(Toolchain):
    """With -MD, clang lists nothing of what it reads for the device."""

    def listing_flags(self, listing: Path) -> list[str]:
        options = ("-header-include-file", str(listing), "-sys-header-deps")
        return [word for option in options for word in ("-Xclang", option)]

    def listed_files(self, listing: str) -> list[str]:
        return [re.sub(r"\\(.)", r"\1", line) for line in listing.splitlines()]


def rocm_folder() -> Path:
    return Path(os.environ.get("ROCM_PATH") or "/opt/rocm")


def hip_toolchain(arch: str) -> Toolchain:
    rocm = rocm_folder()
    chosen = os.environ.get("HIPCC")
    program = find_program(
        [chosen] if chosen else [str(rocm / "llvm/bin/clang++"), "hipcc", "clang++-22"],
        "no HIP compiler was found: install ROCm 7 or later, and set ROCM_PATH if it is not in "
        "/opt/rocm",
    )
    headers = rocm / "include"
    return _HipToolchain(
        program,
        compile_flags=("-x", "hip", "-O3", "-std=c++17", "-fPIC", f"--offload-arch={arch}"),
        # Not linked to a HIP runtime: a library uses the one that opened the device, which may be
        # torch's own copy. A second runtime in the process would not know the first's stream.
        link_flags=("-shared",),
        code_object_flags=DEVICE_ONLY,
        search_flags=(f"--rocm-path={rocm}", f"-I{headers}") if headers.is_dir() else (),
        own_folders=(*SYSTEM_FOLDERS, str(rocm), str(rocm.resolve())),
        variables=("HIPCC_COMPILE_FLAGS_APPEND", "HIPCC_LINK_FLAGS_APPEND"),
    )
