"""What the tests of the workload readers share."""

from pathlib import Path

import pytest

from pipeline.problem import make_problem
from pipeline.workloads import read_workload
from pipeline.workloads.presets import dtype_of

DATA = Path(__file__).parent / "data" / "workloads"
CASES = DATA / "cases"
LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 3,
    "vocab_size": 1000,
    "torch_dtype": "float16",
}


@pytest.fixture(name="read")
def read_fixture(tmp_path):
    def read(text, name="workload", **options):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_workload(path, **options)

    return read


def case(number):
    (path,) = CASES.glob(f"{number}_*")
    return path


def problem(entry):
    return make_problem(entry.request, dtype_of(entry.request))


def only(workload):
    (entry,) = workload.entries
    return problem(entry)


def sizes(workload):
    return [(each.request.m, each.request.n, each.request.k) for each in workload.entries]


def described(workload):
    return [
        f"{p.m}x{p.n}x{p.k} {p.layout} {p.dtype} ×{entry.calls}"
        for entry, p in ((each, problem(each)) for each in workload.entries)
    ]


def notes(workload):
    return "\n".join(workload.notes)
