"""Compile the NVIDIA kernels for an H100, and fail on a register spill. It needs no GPU.

Of `hopper`, which has thousands, it compiles a sample of large tiles. A few of the others spill
some bytes: the largest tiles with the longest epilogues, or swapped and streamed.
tests/test_amd_disassembly.py does the same for the AMD kernels.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import yaml
from pipeline.kernels.python import numba_cuda_tiled
from pipeline.kernels.python.numba_mma.compiling import compiled
from pipeline.kernels.python.numba_mma.launches import Card, schedule_named

from benchmarks.cost_model.kernels import hopper, problem_of
from pipeline import CONF, DATA_ROOT, KERNELS
from pipeline.compiler.cache import build_code_object, build_library
from pipeline.compiler.cuda import cuda_toolchain

ARCH = "sm_90a"

# ptxas reports serialised wgmma instructions as C75xx, "Potential Performance Loss".
FAULT = re.compile(r"\b[1-9]\d* bytes spill|\(C75\d\d\)")

HOPPER_SAMPLE: list[tuple[str, str, dict[str, object]]] = [
    ("bf16", "128x256", {"epilogue": "bias"}),
    ("bf16", "256x192_stream", {}),
    ("bf16", "128x256", {"epilogue": "bias_swiglu"}),
    ("fp8_block", "192x128_seated4", {"m": 1024, "n": 2048}),
    ("fp16", "192x200", {"k": 4097}),
    ("bf16", "128x192_pingpong", {"n": 4097}),
    ("tf32", "256x192_cluster1x1x2", {}),
    ("int8", "128x256", {"groups": [96, 4000]}),
    ("fp8_block", "128x256", {}),
    ("fp8_block", "192x128", {}),
    ("mxfp4", "128x256", {}),
    ("bf16", "skinny_128x128", {}),
    ("fp8_block", "skinny_64x32", {}),
    ("nvfp4", "skinny_64x32", {}),
]

# One kernel for each generation that `numba_cuda` serves.
NUMBA_SAMPLE: list[tuple[Card, str, str, dict[str, object]]] = [
    (Card(80, 108, 166912), "tf32", "128x256", {}),
    (Card(89, 128, 101376), "fp8", "128x64", {}),
    (Card(90, 132, 232448), "bf16", "128x256", {"layout": "nn", "epilogue": "bias_gelu"}),
    (Card(100, 148, 232448), "fp16", "256x128", {}),
    (Card(120, 170, 101376), "int8", "128x128", {}),
]


def logs() -> Iterator[tuple[str, str]]:
    """What was built, and what the compiler printed."""
    yield "harness", build_code_object(KERNELS / "harness" / "harness.cu", ARCH).log
    for file in sorted((CONF / "backend").glob("*.yaml")):
        target = yaml.safe_load(file.read_bytes())["targets"].get("cuda", {})
        sources = [
            path for glob in target.get("sources", []) for path in sorted(KERNELS.glob(glob))
        ]
        if sources:
            yield file.stem, build_library(sources, ARCH, target.get("flags", [])).log
    yield "hopper on demand", _hopper_log()
    for example in sorted((DATA_ROOT / "examples").glob("*.cu")):
        yield example.name, build_library([example], ARCH).log
    yield "numba_cuda fp32", _assemble(_numba_ptx("fp32"))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        yield from pool.map(lambda sample: _tensor_core_log(*sample), NUMBA_SAMPLE)


def _tensor_core_log(
    card: Card, dtype: str, variant: str, fields: dict[str, object]
) -> tuple[str, str]:
    problem = problem_of({"dtype": dtype, "m": 4096, "n": 4096, "k": 4096} | fields)
    path = compiled(schedule_named(problem, card, variant).design, card.capability)
    return f"numba_cuda {dtype} sm_{card.capability}", path.with_suffix(".log").read_text()


def _hopper_log() -> str:
    backend = hopper(nominal_device=True)
    sources = [
        source
        for dtype, variant, fields in HOPPER_SAMPLE
        for case in [{"dtype": dtype, "m": 4096, "n": 4096, "k": 4096} | fields]
        for source in backend.missing_sources(problem_of(case), variant)
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return "".join(built.log for built in pool.map(backend.compile_source, sources))


def _numba_ptx(format: str) -> str:
    numba_cuda_tiled.import_cuda()
    kernel = numba_cuda_tiled.make_kernel(format, format, numba_cuda_tiled.GPU_TILE)
    signature = numba_cuda_tiled.signature(format, format)
    # numba asks the current device which target a kernel's helper functions are for.
    h100 = SimpleNamespace(compute_capability=(9, 0))
    with patch("numba.cuda.dispatcher.get_current_device", return_value=h100):
        return str(numba_cuda_tiled.cuda.compile_ptx(kernel.py_func, signature, cc=(9, 0))[0])


def _assemble(ptx: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder) / "kernel.ptx").write_text(ptx)
        command = [cuda_toolchain(ARCH).program, "-cubin", "-arch=sm_90", "-Xptxas=-v", str(source)]
        return subprocess.check_output(command, cwd=folder, stderr=subprocess.STDOUT, text=True)


def main() -> int:
    failed = False
    for name, log in logs():
        registers = [int(count) for count in re.findall(r"Used (\d+) registers", log)]
        faults = [line for line in log.splitlines() if FAULT.search(line)]
        print(
            f"{name}: {len(registers)} kernels, up to {max(registers)} registers", *faults, sep="\n"
        )
        failed |= bool(faults)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
