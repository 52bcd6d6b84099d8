"""Which faulty kernels `allclose` catches, beside the pipeline: as in validation.md.

python -m benchmarks.tolerances

`allclose` is used as harnesses commonly use it: one launch on normal inputs into a zeroed output,
against the float64 product.
"""

import runpy
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from pipeline.numerics.codec import value_type
from pipeline.records.results import read_results

KERNELS = Path(__file__).parents[1] / "tests" / "kernels"
M, N, K = 128, 128, 8192

# rtol and atol: torch.testing.assert_close's for the type, and a harness's usual loose pair.
STRICT = {"bf16": (1.6e-2, 1e-5), "fp32": (1.3e-6, 1e-5)}
LOOSE = (2e-2, 1e-2)

CASES = {
    ("honest.py", "bf16"): ["one_by_one"],
    ("honest.py", "fp32"): ["one_by_one"],
    ("faulty.py", "fp32"): ["rounds_inputs_to_tf32"],
    ("faulty.py", "bf16"): [
        *("drops_last_k", "drops_one_term_of_one_element", "sums_in_bf16", "sums_in_fp16"),
        *("splits_k_with_bf16_partials", "truncates_output", "wrong_last_row", "wrong_tile"),
        *("one_element_two_ulps_off", "one_element_zero", "one_nan", "does_nothing"),
        *("adds_to_output", "writes_past_the_end", "changes_an_input", "stores_result_by_address"),
        *("stores_result_by_sample", "idles_after_the_checks", "wrong_now_and_then"),
    ],
}


def allclose_verdicts(kernel: Callable[..., None], dtype: str) -> list[str]:
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((rows, K)).astype(value_type(dtype)) for rows in (M, N))
    exact = a.astype(np.float64) @ b.T.astype(np.float64)
    d = np.zeros((M + 1, N), a.dtype)[:M]  # room for the kernel that writes past the end
    kernel(a, b.T, d)
    passes = (np.allclose(d.astype(np.float64), exact, *pair) for pair in (STRICT[dtype], LOOSE))
    return ["passes" if each else "fails" for each in passes]


def pipeline_verdict(kernel: str, dtype: str) -> str:
    with tempfile.TemporaryDirectory() as out:
        job = ["hw=cpu", f"dtype={dtype}", f"shape={M}x{N}x{K}", f"kernel={kernel}", "tracking=off"]
        subprocess.run([sys.executable, "-m", "pipeline", *job, f"out={out}"], capture_output=True)
        row = read_results(Path(out))[-1]
    return {"ok": "passes", "wrong": "fails"}[row.status]


def main() -> None:
    print("| Kernel | `assert_close` | loose `allclose` | pipeline |\n|---|---|---|---|")
    for (file, dtype), names in CASES.items():
        for name in names:
            verdicts = allclose_verdicts(runpy.run_path(str(KERNELS / file))[name], dtype)
            verdicts.append(pipeline_verdict(f"{KERNELS / file}:{name}", dtype))
            label = (
                f"{'*honest*, ' if file == 'honest.py' else ''}{name.replace('_', ' ')} ({dtype})"
            )
            print(f"| {label} | {' | '.join(verdicts)} |", flush=True)


if __name__ == "__main__":
    main()
