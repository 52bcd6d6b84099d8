"""A verdict belongs to the code that ran: each kernel's own helpers, as they are now."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import pipeline
from pipeline.backends.user_code import scope
from pipeline.compiler.sources import source_digest
from pipeline.stages.run import changed_files

SMALL = {"hw": "cpu", "dtype": "fp32", "shape": "4x4x4"}
SWEEP = ("hw=cpu", "dtype=fp32", "out=o")
MULTIPLIES = "    d[...] = a @ b * FACTOR\n"

# How a kernel reaches its FACTOR, and the file that holds it.
AT_THE_TOP = {
    "module": ("from tiles import FACTOR", "tiles.py"),
    "package": ("from parts import FACTOR", "inner.py"),
    "namespace": ("from loose.tiles import FACTOR", "loose/tiles.py"),
    "by name": ("FACTOR = importlib.import_module('tiles').FACTOR", "tiles.py"),
    "own path": ("sys.path.insert(0, str(HERE / 'lib')); from deep import FACTOR", "lib/deep.py"),
    "run": ("FACTOR = runpy.run_path(HERE / 'tiles.py')['FACTOR']", "tiles.py"),
    "data": ("FACTOR = int((HERE / 'tuned.txt').read_text()[-1])", "tuned.txt"),
}

KEEPS_A_LOG = """
import pathlib
FACTOR, MAY_COMPILE, log = 1, "by_hand.cu", pathlib.Path(__file__).with_name("log")
log.touch()
log.write_text(log.read_text() + "loaded")
def gemm(a, b, d):
"""


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    os.utime(path, (0, 0))  # so that only the contents tell an edit
    return str(path)


def kernel(folder, way, factor, lazily=False):
    statement, holder = AT_THE_TOP[way]
    write(folder / holder, f"FACTOR = {factor}")
    write(folder / "parts/__init__.py", "from .sub import FACTOR")
    write(folder / "parts/sub.py", "from inner import FACTOR")
    top = "import importlib, pathlib, runpy, sys\nHERE = pathlib.Path(__file__).parent\n"
    body = (
        f"def gemm(a, b, d):\n    {statement}\n" if lazily else f"{statement}\ndef gemm(a, b, d):\n"
    )
    return write(folder / "gemm.py", top + body + MULTIPLIES)


def statuses(kernels):
    results = pipeline.bench(kernels, **SMALL, timing={"turns": 3, "turn_ms": 0.01})
    return [row["status"] for row in results.rows[1:]]


@pytest.mark.parametrize("lazily", [False, True])
@pytest.mark.parametrize("way", AT_THE_TOP)
def test_old_and_new_each_run_their_own_helper(tmp_path, way, lazily):
    path, modules = sys.path[:], set(sys.modules)
    pair = [kernel(tmp_path / name, way, n, lazily) for name, n in (("old", 1), ("new", 2))]
    assert statuses(pair) == ["ok", "wrong"]
    assert sys.path == path
    assert not {"tiles", "parts", "inner", "loose", "deep"} & (sys.modules.keys() - modules)


def test_a_shared_module_passes_no_helper_from_old_to_new(tmp_path, monkeypatch):
    monkeypatch.setattr(scope, "_edited_packages", set)  # as in a worker
    monkeypatch.syspath_prepend(
        Path(write(tmp_path / "lib/common.py", "from tiles import *")).parent
    )
    text = "import tiles\nfrom common import FACTOR\ndef gemm(a, b, d):\n" + MULTIPLIES
    for name, factor in ("old", 1), ("new", 2):
        write(tmp_path / name / "tiles.py", f"FACTOR = {factor}")
    pair = [write(tmp_path / name / "gemm.py", text) for name in ("old", "new")]
    assert statuses(pair) == ["ok", "wrong"]


@pytest.fixture
def callers_import(monkeypatch):
    def load(folder, name):
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setattr(sys, "dont_write_bytecode", False)
        monkeypatch.setitem(sys.modules, name, None)
        del sys.modules[name]
        return __import__(name)

    return load


@pytest.mark.parametrize(("way", "place"), [("module", "."), ("own path", "lib")])
def test_the_callers_module_of_that_name_is_neither_used_nor_disturbed(
    tmp_path, callers_import, way, place
):
    file = kernel(tmp_path, way, 1)
    name = Path(AT_THE_TOP[way][1]).stem
    own = callers_import(tmp_path / place, name)
    first = pipeline.check(file, **SMALL).rows[0]["build"]
    kernel(tmp_path, way, 2)
    with pytest.raises(AssertionError, match="wrong"):
        pipeline.check(file, **SMALL)
    kernel(tmp_path, way, 1)
    assert pipeline.check(file, **SMALL).rows[0]["build"] == first
    assert sys.modules[name] is own and own.FACTOR == 1


def test_a_helper_elsewhere_that_was_edited_since_its_import_is_read_again(
    tmp_path, callers_import
):
    write(tmp_path / "shared/far.py", "FACTOR = 1")
    callers_import(tmp_path / "shared", "far")
    file = write(tmp_path / "k/k.py", "from far import FACTOR\ndef gemm(a, b, d):\n" + MULTIPLIES)
    write(tmp_path / "shared/far.py", "FACTOR = 2")
    assert statuses([file]) == ["wrong"]


def test_two_libraries_are_not_given_one_helper_library(tmp_path):
    naive = (Path(__file__).parents[1] / "examples/naive.c").read_text()
    for name, factor in ("old", 1), ("new", 2):
        write(tmp_path / name / "h.c", f"int factor(void) {{ return {factor}; }}")
        write(
            tmp_path / name / "k.c", "int factor();" + naive.replace("= sum;", "= sum * factor();")
        )
        script = "cc -shared -fPIC h.c -o libfactor.so && "
        script += "cc -shared -fPIC k.c -o k.so -L. -lfactor '-Wl,-rpath,$ORIGIN'"
        subprocess.run(script, shell=True, check=True, cwd=tmp_path / name)
    assert statuses([str(tmp_path / name / "k.so") for name in ("old", "new")]) == [
        "ok",
        "build_failed",
    ]


def test_every_file_that_was_loaded_is_on_record_even_after_a_crash(cli):
    ways = {"package": True, "data": False, "run": False}
    files = [kernel(cli.folder / way, way, 1, lazily) for way, lazily in ways.items()]
    calls = (
        "def gemm(a, b, d):\n    from {} import FACTOR\n    FACTOR or __import__('os').abort()\n"
    )
    for name in "far", "fatal":
        files += [write(cli.folder / f"k/uses_{name}.py", calls.format(name) + MULTIPLIES)]
    files += [write(cli.folder / "k/logs.py", KEEPS_A_LOG + MULTIPLIES)]
    write(cli.folder / "shared/far.py", "FACTOR = 1")
    write(cli.folder / "k/fatal.py", "FACTOR = 0")
    write(cli.folder / "k/by_hand.cu", '#include "by_hand.h"')
    write(cli.folder / "k/by_hand.h", "")
    command = (*SWEEP, "shape=4x4x4", f"kernel=[{','.join(files)}]")
    path = {"PYTHONPATH": f"{cli.environment()['PYTHONPATH']}:{cli.folder / 'shared'}"}
    first = cli(*command, env=path)
    assert [row["status"] for row in first.rows] == [*["ok"] * 5, "crashed", "ok"], first.output
    assert cli(*command, env=path).rows == first.rows

    (record,) = first.out.glob("cases/*/*/run.json")
    loaded = json.loads(record.read_text())["loaded_files"]
    helpers = ["package/inner.py", "package/parts/sub.py", "data/tuned.txt", "run/tiles.py"]
    helpers += ["shared/far.py", "k/far.py", "k/fatal.py", "k/by_hand.h"]
    for helper in helpers:
        write(cli.folder / helper, "EDITED = FACTOR = 1")
    assert changed_files(loaded.items()) == sorted(str(cli.folder / each) for each in helpers)
    again = cli(*command, env=path)
    assert [row["status"] for row in again.rows] == ["ok"] * 7
    builds = [(old["build"], new["build"]) for old, new in zip(first.rows, again.rows, strict=True)]
    assert all(old != new for old, new in builds[1:])


def test_a_file_saved_during_a_run_is_judged_under_its_new_digest(cli):
    """It is saved between the build and the load, and then restored."""
    right, wrong = (f"FACTOR = {n}\ndef gemm(a, b, d):\n{MULTIPLIES}" for n in (1, 2))
    saves = f"import os\nif os.path.exists('edit'): os.rename('edit', 'mine.py')\n{right}"
    for name, text in {"first.py": saves, "mine.py": wrong, "edit": right}.items():
        write(cli.folder / name, text)
    command = (*SWEEP, "shape=4x4x4", "kernel=[first.py,mine.py]")
    during = cli(*command).row("mine")
    assert (during["status"], during["build"]) == ("ok", source_digest(cli.folder / "mine.py"))
    write(cli.folder / "mine.py", wrong)
    assert cli(*command).row("mine")["status"] == "wrong"
