"""A cached build is that of the files as they are, and a machine's fault fails no source."""

import ctypes
import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from waiting import wait_until

from pipeline import KERNELS
from pipeline.compiler import cache, reads, running
from pipeline.compiler.cache import build_code_object, build_library
from pipeline.errors import BuildFailed, MachineFault, Unsupported, UsageError

RETURNS = "\nint value(void) { return VALUE; }\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMM_PIPELINE_CACHE", str(tmp_path / "cache"))
    (tmp_path / "a b#$").mkdir()
    monkeypatch.chdir(tmp_path / "a b#$")


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return Path(name)


def value_of(source, *flags):
    return ctypes.CDLL(build_library([Path(source)], "", flags).path).value()


def compiler(monkeypatch, script):
    """CC runs `script` in place of each build."""
    text = f'#!/bin/sh\n[ "$1" = --version ] && exec cc --version\n{script}\n'
    write("my-cc", text).chmod(0o755)
    monkeypatch.setenv("CC", str(Path("my-cc").absolute()))


@pytest.mark.parametrize(
    ("include", "flags", "variable"),
    [
        ('#define NAME "inc/v.h"\n#include NAME', [], None),
        ("#include NAME", ['-DNAME="inc/v.h"'], None),
        ("#include <v.h>", [], "CPATH"),
        ("#include <v.h>", [], "C_INCLUDE_PATH"),
        ("#include <v.h>", ["-isystem", "inc"], None),
        ("", ["-include", "v.h", "-I", "inc"], None),
    ],
)
def test_an_edit_to_any_header_is_built(monkeypatch, include, flags, variable):
    if variable:
        monkeypatch.setenv(variable, "inc")
    write("k.c", include + RETURNS)
    for value in 1, 2, 1:
        write("inc/v.h", f"#define VALUE {value}\n")
        assert value_of("k.c", *flags) == value


def test_a_header_that_is_now_found_first_is_built(monkeypatch):
    optional = '#if __has_include("tuned.h")\n#undef VALUE\n#define VALUE 4\n#endif'
    write("k.c", '#include "sub/v.h"\n' + optional + RETURNS)
    for value, place in enumerate(["one", "two", "."], 1):
        write(f"{place}/sub/v.h", f"#define VALUE {value}\n")
    Path("sub/v.h").rename("sub/later")
    for value, search in (1, "one:two"), (2, "two:one"):
        monkeypatch.setenv("CPATH", search)
        assert value_of("k.c") == value
    Path("sub/later").rename("sub/v.h")
    assert value_of("k.c") == 3
    write("tuned.h", "")
    assert value_of("k.c") == 4


def test_an_edit_to_a_static_library_is_linked():
    write("k.c", "int inner(void);\n#define VALUE inner()" + RETURNS)
    for value in 1, 2:
        write("inner.c", f"int inner(void) {{ return {value}; }}")
        subprocess.run("cc -fPIC -c inner.c && ar r libinner.a inner.o", shell=True, check=True)
        assert value_of("k.c", "-L.", "-linner") == value


def test_two_libraries_share_no_inline_variable():
    for value in 1, 2:
        table = f"inline volatile int table[] = {{{value}}};\n#define VALUE table[0]\n"
        assert value_of(write(f"{value}/k.cpp", table + 'extern "C"' + RETURNS)) == value


@pytest.mark.parametrize(
    ("language", "arch", "on_device"),
    [(".cu", "sm_90", "__CUDA_ARCH__"), (".hip", "gfx942", "__HIP_DEVICE_COMPILE__")],
)
def test_a_header_of_device_code_counts(tmp_path, monkeypatch, language, arch, on_device):
    monkeypatch.chdir(tmp_path)  # nvcc hands its paths to a shell
    kernel = 'extern "C" __attribute__((global)) void k(int* out) { *out = VALUE; }\n'
    source = write("k" + language, f'#ifdef {on_device}\n#include "v h.h"\n#endif\n' + kernel)
    made = set()
    for value in 1, 2:
        write("v h.h", f"#define VALUE {value}\n")
        try:
            made.add(build_code_object(source, arch).path.read_bytes())
        except (Unsupported, UsageError) as error:
            pytest.skip(str(error))
    assert len(made) == 2


@pytest.mark.parametrize("saved", ["k.c", "v.h"])
def test_a_file_saved_while_it_is_compiled_is_not_cached_as_the_other(monkeypatch, saved):
    write("k.c", '#include "v.h"\nint value(void) { return VALUE + 1 - 1; }\n')
    first = write("v.h", "#define VALUE 1\n") and Path(saved).read_text()
    write("edit", first.replace("1", "2", 1))
    compiler(monkeypatch, f'cc "$@" && if [ -e edit ]; then mv edit {saved}; fi')
    assert value_of("k.c") == 2
    write(saved, first)
    assert value_of("k.c") == 1


def test_builds_that_start_together_compile_once(monkeypatch):
    compiler(monkeypatch, 'echo >> calls; sleep 0.2; exec cc "$@"')
    source = write("k.c", "#define VALUE 1" + RETURNS)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(value_of, [source] * 3)) == [1] * 3
    assert len(Path("calls").read_text()) == 2  # and link once


def test_a_cache_serves_a_checkout_at_another_path(tmp_path, monkeypatch):
    write("here/kernels/k.c", '#include <stdio.h>\n#include "abi.h"\n#define VALUE 1' + RETURNS)
    shutil.copy(KERNELS / "abi.h", "here/kernels")
    digests = set()
    for root in Path("here").absolute(), Path("there").absolute():
        monkeypatch.setattr(reads, "DATA_ROOT", root)
        for module in reads, cache:
            monkeypatch.setattr(module, "KERNELS", root / "kernels")
        digests.add(build_library([root / "kernels/k.c"], "").digest)
        root.rename("there")
        monkeypatch.setenv("GEMM_PIPELINE_CACHE", str(tmp_path / "copy"))
        shutil.copytree(tmp_path / "cache", tmp_path / "copy", dirs_exist_ok=True)
        monkeypatch.setattr(cache, "run_compiler", None)
    assert len(digests) == 1


@pytest.mark.parametrize("damaged", ["*.so", "*.[os]*", "*.json"])
def test_a_cached_file_that_was_cut_off_is_built_again(tmp_path, damaged):
    source = write("k.c", "#define VALUE 7" + RETURNS)
    build_library([source], "")
    for path in tmp_path.glob(f"cache/*/{damaged}"):
        os.truncate(path, path.stat().st_size // 2)
    loads = f"import ctypes; exit(ctypes.CDLL('{build_library([source], '').path}').value())"
    assert (
        subprocess.run([sys.executable, "-S", "-c", "from sys import exit;" + loads]).returncode
        == 7
    )


@pytest.mark.parametrize(
    ("script", "fault"),
    [
        ('ulimit -f 0; exec cc "$@"', OSError),
        ("exec cc -S -o /dev/full k.c", OSError),
        ('ulimit -v 45000; exec cc "$@"', MachineFault),
        ("kill -9 $$", MachineFault),
        ("echo 'cc: fatal error: Killed signal terminated program cc1'; exit 1", MachineFault),
    ],
)
def test_a_machines_fault_is_no_failed_build(monkeypatch, script, fault):
    compiler(monkeypatch, script)
    with pytest.raises(fault) as caught:
        value_of(write("k.c", "#define VALUE 1" + RETURNS))
    assert fault is MachineFault or caught.value.errno == errno.ENOSPC


def test_a_source_that_speaks_of_a_full_disk_still_fails_its_build():
    text = '#error No space left on device\nint f() { puts("Cannot allocate memory") }\n'
    with pytest.raises(BuildFailed):
        value_of(write("k.c", text))


def test_a_timeout_ends_the_compilers_children(monkeypatch):
    monkeypatch.setattr(running, "COMPILE_TIMEOUT_S", 0.5)
    compiler(monkeypatch, "setsid sleep 600 & echo $! > child; wait")
    with pytest.raises(BuildFailed, match="did not finish"):
        value_of(write("k.c", ""))
    child = int(Path("child").read_text())
    wait_until(
        lambda: not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie", 9
    )
