"""grid=, swept flags, and the tuner's budget."""

import csv
import shlex
import time
from pathlib import Path

import pytest

import pipeline
from pipeline.errors import UsageError

BLOCKED = Path(__file__).parents[1] / "examples" / "blocked.c"
SMALL = {"hw": "cpu", "dtype": "fp32", "shape": "12x20x36", "timing.turns": 3}
AS_BLOCKED = SMALL | {"layout": "nn", "signature": "m,n,k,a,b,d"}


def test_each_point_is_validated_ranked_and_can_be_reproduced(cli):
    source = BLOCKED.read_text().replace("step < k", "step < k - (TM == 4 && TN == 8)")
    (cli.folder / "mine.c").write_text(
        source + '#if TN == 64\n#error "unsupported: wide"\n#endif\n'
    )
    options = [f"{key}={value}" for key, value in AS_BLOCKED.items()]
    ran = cli(*options, "kernel=mine.c", "grid={TM:[2,4],TN:[8,16,64]}")
    points = {(row["grid"]["TM"], row["grid"]["TN"]): row for row in ran.rows[1:]}
    assert ran.status == 1 and {row["backend"] for row in points.values()} == {"mine"}
    assert (points[4, 8]["status"], points[4, 8]["rank"]) == ("wrong", None)
    assert (points[2, 64]["status"], points[2, 64]["reason"]) == ("unsupported", "wide")
    timed = sorted((row for row in points.values() if row["time_us"]), key=lambda r: r["time_us"])
    assert [row["rank"] for row in timed] == [1, 2, 3]
    for text in (ran.stdout, (ran.out / "report.html").read_text()):
        assert "mine TM=2 TN=16" in text and "rank" in text
    lines = list(csv.DictReader((ran.out / "results.csv").open()))
    assert (lines[1]["grid.TM"], lines[1]["rank"]) == (str(timed[0]["grid"]["TM"]), "1")

    again = cli(*shlex.split(points[4, 8]["reproduce"])[3:]).row("mine")
    assert (again["grid"], again["failure"]) == (points[4, 8]["grid"], points[4, 8]["failure"])


def test_keywords_are_swept_in_the_kernels_that_take_them():
    def chunked(a, b, depth, order="up"):
        starts = range(0, len(b), depth)[:: 1 if order == "up" else -1]
        return sum(a[:, at : at + depth] @ b[at : at + depth] for at in starts)

    grid = {"depth": [4, 36], "order": ["up", "down"]}
    results = pipeline.bench({"new": chunked, "old": lambda a, b: a @ b}, grid=grid, **SMALL)
    assert results.ok and [len(row["grid"]) for row in results.rows] == [0, 2, 2, 2, 2, 0]


def test_a_macro_that_the_file_overrides_is_refused(tmp_path):
    (file := tmp_path / "fixed.c").write_text("#define TM 8\n" + BLOCKED.read_text())
    rows = pipeline.bench(file, grid={"TM": [2, 4]}, **AS_BLOCKED).rows[1:]
    assert all(row["status"] == "build_failed" and "#ifndef TM" in row["reason"] for row in rows)


def test_a_misspelt_axis_is_refused_and_command_line_text_is_read():
    with pytest.raises(UsageError, match="called TK"):
        pipeline.check(BLOCKED, grid={"TK": [2]}, **AS_BLOCKED)
    as_typed = {"signature": "[m,n,k,a,b,d]", "shape": "[3x4x5,6x7x8]", "grid": "{TM:[2,4]}"}
    assert len(pipeline.check(BLOCKED, **AS_BLOCKED | as_typed).rows) == 4


def test_swept_flags_show_in_the_rows(cli):
    options = [f"{key}={value}" for key, value in AS_BLOCKED.items() if key != "signature"]
    ran = cli(
        "-m", *options, "signature=[m,n,k,a,b,d]", f"kernel={BLOCKED}", "compile.flags=-O1,-O2"
    )
    assert [row["options"].get("compile.flags") for row in ran.rows] == [None, "-O1", None, "-O2"]
    assert "blocked compile.flags=-O1" in ran.stdout


def test_every_variant_is_validated_whatever_the_search():
    def kernel(a, b, variant):
        time.sleep(0 if variant == "quick" else 0.002)
        return a @ b + variant.startswith("bad")

    kernel.VARIANTS = ["quick", "bad1", "slow", "bad2"]
    for search in ("first", "heuristic"):
        results = pipeline.bench(kernel, tune={"search": search}, **SMALL)
        row = results.rows[1]
        assert (results.ok, row["status"], row["variant"]) == (False, "wrong", "bad1")
        assert "Also wrong: bad2" in row["reason"] and row["time_us"] is None
    assert pipeline.bench(kernel, variant="quick", **SMALL).ok


def test_compiling_is_free_and_a_short_search_is_not_cached_as_a_whole_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMM_PIPELINE_CACHE", str(tmp_path))
    (file := tmp_path / "mine.py").write_text(
        "import time\n"
        "VARIANTS, compiled = ['x', 'y', 'z'], set()\n"
        "def gemm(a, b, variant):\n"
        "    time.sleep(0.001 if variant in compiled else 0.7)\n"
        "    compiled.add(variant)\n"
        "    return a @ b\n"
    )

    def search(budget_s, **keys):
        row = pipeline.bench(file, tune={"budget_s": budget_s, "cache": True}, **SMALL | keys).rows[
            1
        ]
        return [each["outcome"] == "cached" for each in row["candidates"]], row["reason"] or ""

    # Without validation, each variant's first launch falls inside the search.
    assert search(1.3, validate=False) == ([False] * 3, "")
    file.write_text(file.read_text().replace("0.7", "0"))
    cached, reason = search(1e-4)
    assert cached == [False] and "cut short by tune.budget_s=0.0001, after 1 of 3" in reason
    cached, reason = search(1e-4)
    assert cached == [True] and "cut short" in reason
    assert search(10) == ([False] * 3, "")
    assert search(20) == ([True], "")
