"""The sweeps behind docs/performance.md, and the speed-up that each figure aims for."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import yaml

from pipeline import CONF
from pipeline.records.results import Result

GPT2_LOG = Path(__file__).parent / "gpt2_training.log"  # two layers, one step, PyTorch 2.11

# 32 uneven experts with 128 rows on average.
EXPERTS = [128 + (37 * expert % 32 - 16) * 6 + 3 for expert in range(32)]

HOPPER = ("hw=h100", "backend=hopper")
BF16 = (*HOPPER, "shape=[square,llama_prefill,llama_decode,ragged]")
FP8 = (*HOPPER, "dtype=fp8_block", "shape=[deepseek,6144x4608x7168]")
GPT2 = (*HOPPER, f"workload={GPT2_LOG}")
# Short turns, so that both rivals meet every phase of the power controller in the time there is.
SUSTAINED = (
    *("timing=sustained", "timing.statistic=mean", "timing.warmup_s=1.2"),
    *("timing.turns=8", "timing.turn_ms=100"),
)
TWINS = ("hw=h100", "shape=4096:8192", "+backend@backend.twin=cublaslt")
CPU = ("hw=cpu", "backend=native", "timing.budget_s=5")

GPU_SWEEPS = {
    "bf16": BF16,
    "fp8": FP8,
    "gpt2": GPT2,
    "mx": ("-m", *HOPPER, "dtype=mxfp4,mxfp8,nvfp4", "shape=[4096x4096x4096,16x28672x4096]"),
    "mx_large": (*HOPPER, "dtype=mxfp4", "shape=8192x8192x8192"),
    "grouped": ("-m", *HOPPER, "dtype=bf16,fp8_block", "shape=1x4096x7168", f"groups={EXPERTS}"),
    "straddling": (*HOPPER, "shape=3000x3000x3000"),
    "narrow": (*HOPPER, "shape=ragged", "backend.cublaslt.narrow_reduction=true"),
    "timer": (
        *(*TWINS, "backend=[twin,first]", "+backend@backend.first=cublaslt"),
        "backend.first.search=first",
    ),
    "classic": ("+experiment=hopper_bf16",),
    "bf16_sustained": (*BF16, *SUSTAINED),
    "fp8_sustained": (*FP8, *SUSTAINED),
    "timer_sustained": (*TWINS, "backend=twin", *SUSTAINED),
    "gpt2_sustained": (*GPT2, *SUSTAINED),
}
CPU_SWEEPS = {
    "cpu_fp32": (*CPU, "dtype=fp32", "shape=2048x2048x2048"),
    "cpu_bf16": (*CPU, "shape=[2048x2048x2048,16x4096x4096]"),
}


@dataclass(frozen=True)
class Goal:
    label: str
    sweep: str
    covers: Callable[[Result], bool]
    target: float | None
    backend: str = "hopper"
    by_total_time: bool = False  # and not the geometric mean


def _shapes(
    *names: str, dtype: str | None = None, m: range | None = None
) -> Callable[[Result], bool]:
    """Rows of these suites or sizes."""
    files = [CONF / "shape" / f"{name}.yaml" for name in names]
    sizes = {
        *names,
        *(s for f in files if f.exists() for s in yaml.safe_load(f.read_bytes())["sizes"]),
    }
    return lambda row: (
        (not names or f"{row.m}x{row.n}x{row.k}" in sizes)
        and dtype in (None, row.dtype)
        and (m is None or row.m in m)
    )


CUBE, LARGE_CUBE, DECODE = "4096x4096x4096", "8192x8192x8192", "16x28672x4096"
GOALS = [
    Goal("bf16 4096³", "bf16", _shapes(CUBE), 0.95),
    Goal("bf16 8192³", "bf16", _shapes(LARGE_CUBE), 0.95),
    Goal("bf16 `square` and `llama_prefill`", "bf16", _shapes("square", "llama_prefill"), 1.03),
    Goal("bf16 `llama_decode`", "bf16", _shapes("llama_decode"), 1.08),
    Goal("bf16 `ragged`", "bf16", _shapes("ragged"), 4),
    Goal("the same, cuBLASLt allowed bf16 split-K", "narrow", _shapes(), None),
    Goal("bf16 3000³", "straddling", _shapes(), None),
    Goal("GPT-2 training step, by total time", "gpt2", _shapes(), 2, by_total_time=True),
    Goal("`fp8_block` `deepseek`, M ≤ 128", "fp8", _shapes("deepseek", m=range(129)), 1.28),
    Goal("`fp8_block` `deepseek`, M = 4096", "fp8", _shapes("deepseek", m=range(4096, 4097)), 1.15),
    Goal("`fp8_block` 6144×4608×7168", "fp8", _shapes("6144x4608x7168"), 1.10),
    Goal("`mxfp4` 4096³", "mx", _shapes(CUBE, dtype="mxfp4"), 1.3),
    Goal("`mxfp4` 8192³", "mx_large", _shapes(), 1.3),
    Goal("`mxfp4` 16×28672×4096", "mx", _shapes(DECODE, dtype="mxfp4"), 2.5),
    Goal("`mxfp8` 4096³", "mx", _shapes(CUBE, dtype="mxfp8"), 0.8),
    Goal("`mxfp8` 16×28672×4096", "mx", _shapes(DECODE, dtype="mxfp8"), 1.6),
    Goal("`nvfp4` 4096³", "mx", _shapes(CUBE, dtype="nvfp4"), 0.8),
    Goal("`nvfp4` 16×28672×4096", "mx", _shapes(DECODE, dtype="nvfp4"), None),
    Goal("32 experts, bf16", "grouped", _shapes(dtype="bf16"), 1),
    Goal("32 experts, `fp8_block`", "grouped", _shapes(dtype="fp8_block"), 1),
    Goal("cuBLASLt against itself", "timer", _shapes(), None, "twin"),
    Goal("`native` fp32 2048³", "cpu_fp32", _shapes(), 0.95, "native"),
    Goal("`native` bf16 2048³", "cpu_bf16", _shapes("2048x2048x2048"), 1, "native"),
    Goal("`native` bf16 16×4096×4096", "cpu_bf16", _shapes("16x4096x4096"), 2, "native"),
]
