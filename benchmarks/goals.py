"""The sweeps behind docs/reference/performance.md, and the speed-up that each figure aims for."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import yaml

from pipeline import CONF
from pipeline.records.results import Result
from pipeline.workloads.drawn import TRAINING_PASSES

GPT2_LOG = Path(__file__).parent / "gpt2_training.log"  # two layers, one step, PyTorch 2.11
GPT2_LAYERS_RECORDED, GPT2_LAYERS, GPT2_VOCABULARY = 2, 12, 50257
PADDED_MM = Path(__file__).parent / "padded_mm.py"

# 32 uneven experts with 128 rows on average.
EXPERTS = [128 + (37 * expert % 32 - 16) * 6 + 3 for expert in range(32)]

H100 = ("hw=h100", "timing.turns=7")
FIRST = (*H100, "backend=hopper", "backend.hopper.search=first")

# The cost model was fitted on draws from 100 on, and no kernel was developed on this one.
DRAW = "draw=3"
CLASSES = {"small": "up to 128", "middle": "129 to 1024", "large": "1025 to 8192"}

# `hopper` again: with no launch overlapping the one before it, and with its best of eight.
COPIES = {
    "serial": ("backend.serial.search=first", "backend.serial.overlap=false"),
    "tuned": (),
}


def _beside(*others: str) -> tuple[str, ...]:
    """`hopper`'s first choice and these, which share each case's inputs and reference."""
    copies = [name for name in others if name in COPIES]
    return (
        *(*H100, f"backend=[hopper,{','.join(others)}]", "backend.hopper.search=first"),
        *(f"+backend@backend.{name}=hopper" for name in copies),
        *(option for name in copies for option in COPIES[name]),
    )


def _llama_layers(*tokens: int) -> str:
    layers = ("4096x4096", "28672x4096", "4096x14336", "6144x4096")
    return f"shape=[{','.join(f'{m}x{layer}' for m in tokens for layer in layers)}]"


GATE_AND_UP = [f"{tokens}x28672x4096" for tokens in (1, 16, 256, 2048)]  # Llama-3-8B's
W4A16_TARGETS = {1: 2.75, 16: 2.5, 64: 1.9, 128: 1.5, 256: 1.1, 1024: 1.0, 4096: 1.0}  # by tokens
WEIGHT_TARGETS = {
    "w4a16": W4A16_TARGETS,
    **{
        dtype: {m: round(0.93 * each, 2) for m, each in W4A16_TARGETS.items() if m <= 1024}
        for dtype in ("w4a16_zp", "mxfp4_a16", "nvfp4_a16")
    },
    **{dtype: {16: 1.7} for dtype in ("w8a16", "fp8_a16", "w8a8")},
}
QUANTISED = (*_beside("serial", "humming"), "init=outliers")
# gpt-oss-20b's 32 experts, of which each of 64 tokens takes four.
ROUTED_TOKENS = [8 + (7 * expert % 16 - 8) + expert % 2 for expert in range(32)]
TWINS = ("hw=h100", "shape=4096:8192", "+backend@backend.twin=cublaslt")
CPU = ("hw=cpu", "backend=native", "timing.budget_s=5")

GPU_SWEEPS = {
    **{name: (*_beside("serial", "tuned"), DRAW, f"shape=models_{name}") for name in CLASSES},
    "training": (*_beside("serial"), DRAW, "shape=models_training"),
    "attention": (*_beside("serial"), DRAW, "shape=models_attention"),
    **{
        f"fp8_{name}": (
            *(*_beside("serial", "deepgemm"), DRAW),
            *("dtype=fp8_block", f"shape=models_{name}"),
        )
        for name in CLASSES
    },
    **{
        dtype: (*FIRST, DRAW, f"dtype={dtype}", "shape=[models_middle,models_large]")
        for dtype in ("tf32", "int8")
    },
    "sustained": (
        *("hw=h100", DRAW, "backend=hopper", "backend.hopper.search=first"),
        *("shape=models_large", "timing=sustained"),
    ),
    "bf16": (*FIRST, "shape=[square,llama_prefill,llama_decode,3000x3000x3000]"),
    "ragged": (*FIRST, "shape=ragged", f"kernel={PADDED_MM}"),
    "fp8": (*_beside("serial", "deepgemm"), "dtype=fp8_block", "shape=[deepseek,6144x4608x7168]"),
    "gpt2": (*FIRST, f"workload={GPT2_LOG}"),
    "mx": (
        *("-m", *FIRST, "init=outliers", "dtype=mxfp4,mxfp8,nvfp4"),
        "shape=[4096x4096x4096,16x28672x4096]",
    ),
    "mx_normal": (*FIRST, "dtype=mxfp4", "shape=4096x4096x4096"),
    "mx_large": (*FIRST, "init=outliers", "dtype=mxfp4", "shape=8192x8192x8192"),
    "grouped": ("-m", *FIRST, "dtype=bf16,fp8_block", "shape=1x4096x7168", f"groups={EXPERTS}"),
    "swiglu": (*FIRST, "epilogue=swiglu", f"shape=[{','.join(GATE_AND_UP)}]"),
    **{
        dtype: (*QUANTISED, f"dtype={dtype}", _llama_layers(*targets))
        for dtype, targets in WEIGHT_TARGETS.items()
    },
    # By itself, because a rival that a graph cannot replay changes how all are launched.
    "torch_int4": (
        *(*_beside("humming", "torch_int4"), "init=outliers", "dtype=w4a16"),
        _llama_layers(1, 16),
    ),
    **{
        f"w4a16_{name}": (*QUANTISED, DRAW, "dtype=w4a16", f"shape=models_{name}")
        for name in CLASSES
    },
    "experts": (*QUANTISED, "dtype=mxfp4_a16", "shape=1x2880x2880", f"groups={ROUTED_TOKENS}"),
    "timer": (
        *(*TWINS, "backend=[twin,first]", "+backend@backend.first=cublaslt"),
        "backend.first.search=first",
    ),
    "timer_sustained": (
        *(*TWINS, "backend=twin", "timing=sustained", "timing.statistic=mean"),
        *("timing.warmup_s=1.2", "timing.turns=8", "timing.turn_ms=100"),
    ),
    "classic": ("+experiment=hopper_bf16",),
    "numba_cuda": ("hw=h100", "backend=numba_cuda", "shape=[square,llama_prefill,llama_decode]"),
}
# Names for several sweeps at once.
PARTS = {
    "models": [*CLASSES, "training", "attention"],
    "formats": [*(f"fp8_{name}" for name in CLASSES), "tf32", "int8"],
    "suites": ["bf16", "ragged", "fp8", "gpt2", "mx", "mx_normal", "mx_large", "grouped", "swiglu"],
    "weights": [*WEIGHT_TARGETS, "torch_int4", *(f"w4a16_{name}" for name in CLASSES), "experts"],
    "checks": ["timer", "timer_sustained", "classic", "numba_cuda"],
    "cpu": ["cpu_fp32", "cpu_bf16", "cpu_int8"],
}
CPU_SWEEPS = {
    "cpu_fp32": (*CPU, "dtype=fp32", "shape=[2048x2048x2048,1x4096x4096]"),
    **{
        f"cpu_{dtype}": (
            *CPU,
            f"dtype={dtype}",
            "baseline=torch",
            "shape=[2048x2048x2048,16x4096x4096]",
        )
        for dtype in ("bf16", "int8")
    },
}


@dataclass(frozen=True)
class Goal:
    label: str
    sweep: str
    covers: Callable[[Result], bool]
    target: float | None
    backend: str = "hopper"
    over: str | None = None  # another of the sweep's backends, in place of its baseline
    or_baseline: bool = False  # on the shapes where that is the faster of the two
    calls: Callable[[Result], int] | None = None  # for total time, in place of the geometric mean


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


def _with_humming(
    label: str, sweep: str, covers: Callable[[Result], bool], target: float | None
) -> list[Goal]:
    return [
        Goal(label, sweep, covers, target),
        Goal("the same, over Humming", sweep, covers, None, over="humming"),
    ]


def _named(ending: str) -> Callable[[Result], bool]:
    return lambda row: row.name.endswith(ending)


def _gpt2_calls(row: Result) -> int:
    is_output_layer = GPT2_VOCABULARY in (row.m, row.n, row.k)
    return row.calls if is_output_layer else row.calls * GPT2_LAYERS // GPT2_LAYERS_RECORDED


CUBE, LARGE_CUBE, DECODE = "4096x4096x4096", "8192x8192x8192", "16x28672x4096"
GOALS = [
    *(
        Goal(f"bf16, {tokens} tokens", name, _shapes(), target)
        for (name, tokens), target in zip(CLASSES.items(), (1.13, 1.06, 1.025), strict=True)
    ),
    Goal("bf16, the three kinds below", "training", _shapes(), 1.025),
    *(Goal(f"bf16, {name}", "training", _named(name), 1.025) for name in TRAINING_PASSES),
    Goal("bf16, batches of attention", "attention", _shapes(), None),
    *(
        Goal(f"`fp8_block`, {tokens} tokens", f"fp8_{name}", _shapes(), None)
        for name, tokens in CLASSES.items()
    ),
    *(
        Goal(f"over DeepGEMM, {tokens} tokens", f"fp8_{name}", _shapes(), target, over="deepgemm")
        for (name, tokens), target in zip(CLASSES.items(), (1.15, 1.08, 1.05), strict=True)
    ),
    *(
        Goal(
            *(f"over the faster of both, {tokens} tokens", f"fp8_{name}", _shapes(), None),
            over="deepgemm",
            or_baseline=True,
        )
        for name, tokens in CLASSES.items()
    ),
    *(
        Goal(f"{dtype}, {CLASSES[name]} tokens", dtype, _shapes(m=tokens), 1)
        for name, tokens in (("middle", range(1025)), ("large", range(1025, 8193)))
        for dtype in ("tf32", "int8")
    ),
    *(
        Goal(f"tuned over the first choice, {tokens}", name, _shapes(), None, "tuned", "hopper")
        for name, tokens in CLASSES.items()
    ),
    Goal("bf16, 1025 to 8192 tokens, sustained", "sustained", _shapes(), None),
    Goal("bf16 4096³", "bf16", _shapes(CUBE), 0.95),
    Goal("bf16 8192³", "bf16", _shapes(LARGE_CUBE), 0.95),
    Goal("bf16 3000³", "bf16", _shapes("3000x3000x3000"), None),
    Goal("bf16 `square` and `llama_prefill`", "bf16", _shapes("square", "llama_prefill"), 1.03),
    Goal("bf16 `llama_decode`", "bf16", _shapes("llama_decode"), 1.08),
    *(Goal(f"bf16 `swiglu`, {each}", "swiglu", _shapes(each), None) for each in GATE_AND_UP),
    Goal("bf16 `ragged`", "ragged", _shapes(), 4),
    Goal("the same, over padding in PyTorch", "ragged", _shapes(), None, over="padded_mm"),
    Goal("GPT-2 training step, 12 layers", "gpt2", _shapes(), None, calls=_gpt2_calls),
    Goal(
        *("the same, without the output layer", "gpt2"),
        *(lambda row: GPT2_VOCABULARY not in (row.m, row.n, row.k), None),
        calls=_gpt2_calls,
    ),
    Goal("`fp8_block` `deepseek`, M ≤ 128", "fp8", _shapes("deepseek", m=range(129)), 1.28),
    Goal("`fp8_block` `deepseek`, M = 4096", "fp8", _shapes("deepseek", m=range(4096, 4097)), 1.15),
    Goal("`fp8_block` 6144×4608×7168", "fp8", _shapes("6144x4608x7168"), 1.10),
    *(
        Goal(
            *(f"over DeepGEMM, `deepseek`, M = {m}", "fp8"),
            *(_shapes("deepseek", m=range(m, m + 1)), target),
            over="deepgemm",
        )
        for m, target in ((64, None), (128, 1.05), (4096, None))
    ),
    Goal("`mxfp4` 4096³", "mx", _shapes(CUBE, dtype="mxfp4"), 1.3),
    Goal("`mxfp4` 4096³, normal data", "mx_normal", _shapes(), 1.7),
    Goal("`mxfp4` 8192³", "mx_large", _shapes(), 1.3),
    Goal("`mxfp4` 16×28672×4096", "mx", _shapes(DECODE, dtype="mxfp4"), 2.5),
    Goal("`mxfp8` 4096³", "mx", _shapes(CUBE, dtype="mxfp8"), 0.8),
    Goal("`mxfp8` 16×28672×4096", "mx", _shapes(DECODE, dtype="mxfp8"), 1.6),
    Goal("`nvfp4` 4096³", "mx", _shapes(CUBE, dtype="nvfp4"), 0.8),
    Goal("`nvfp4` 16×28672×4096", "mx", _shapes(DECODE, dtype="nvfp4"), None),
    Goal("32 experts, bf16", "grouped", _shapes(dtype="bf16"), 1),
    Goal("32 experts, `fp8_block`", "grouped", _shapes(dtype="fp8_block"), 1),
    *(
        goal
        for dtype, targets in WEIGHT_TARGETS.items()
        for m, target in targets.items()
        for goal in _with_humming(f"`{dtype}`, M = {m}", dtype, _shapes(m=range(m, m + 1)), target)
    ),
    *(
        goal
        for name, tokens in CLASSES.items()
        for goal in _with_humming(f"`w4a16`, {tokens} tokens", f"w4a16_{name}", _shapes(), None)
    ),
    *(
        Goal(
            *(f"`w4a16` over torch's int4, M = {m}", "torch_int4"),
            *(_shapes(m=range(m, m + 1)), None),
            over="torch_int4",
        )
        for m in (1, 16)
    ),
    *_with_humming("32 experts, `mxfp4_a16`", "experts", _shapes(), None),
    Goal("cuBLASLt against itself", "timer", _shapes(), None, "twin"),
    Goal(
        "`numba_cuda`, large",
        "numba_cuda",
        _shapes("square", "llama_prefill", m=range(2048, 8193)),
        0.7,
        "numba_cuda",
    ),
    Goal("`numba_cuda` `llama_decode`", "numba_cuda", _shapes("llama_decode"), 0.85, "numba_cuda"),
    Goal("`native` fp32 2048³", "cpu_fp32", _shapes("2048x2048x2048"), 1, "native"),
    Goal("`native` fp32 1×4096×4096", "cpu_fp32", _shapes("1x4096x4096"), 1, "native"),
    Goal("`native` bf16 2048³", "cpu_bf16", _shapes("2048x2048x2048"), 1, "native"),
    Goal("`native` bf16 16×4096×4096", "cpu_bf16", _shapes("16x4096x4096"), 1.1, "native"),
    Goal("`native` int8", "cpu_int8", _shapes(), 1, "native"),
]
