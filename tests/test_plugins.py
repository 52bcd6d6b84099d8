"""Backends from other packages, and the `gemm-pipeline` command."""

import os
import shlex
import subprocess
import sys
import tomllib
from dataclasses import replace

import pytest
from conftest import ROOT

import pipeline
from pipeline.backends.loading import build, load
from pipeline.devices.cpu import CpuDevice
from pipeline.errors import BuildFailed, Unsupported
from pipeline.presets import BuiltInPresets
from pipeline.settings import BackendSpec, Target

FP32 = ("hw=cpu", "dtype=fp32", "shape=12x20x36")
PEER = """
from pipeline.backends.python_function import PythonBackend
from pipeline.backends.views import as_numpy

def load(device, options):
    def gemm(a, b, d):
        d[...] = a @ b + options.get("error", 0)
    return PythonBackend(gemm, as_numpy)
"""


def install_peer(site, version):
    (metadata := site / "some_peer.dist-info").mkdir(parents=True, exist_ok=True)
    (metadata / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: some-peer\nVersion: {version}\n"
    )
    (metadata / "entry_points.txt").write_text("[gemm_pipeline.backends]\npeer = some_peer:load\n")
    (site / "some_peer.py").write_text(PEER)


def test_an_entry_point_is_a_backend_and_its_version_is_part_of_the_fingerprint(cli, monkeypatch):
    install_peer(site := cli.folder / "site", "1.0")
    path = {"PYTHONPATH": f"{cli.environment()['PYTHONPATH']}{os.pathsep}{site}"}

    def peer(*options):
        return cli(*FP32, "backend=peer", "out=same", *options, env=path).row("peer")

    first = peer()
    assert (first["status"], first["environment"]["some-peer"]) == ("ok", "1.0")
    assert peer()["id"] == first["id"]
    install_peer(site, "1.1")
    assert peer()["id"] != first["id"]
    assert peer("+backend.peer.error=1")["status"] == "wrong"
    monkeypatch.syspath_prepend(site)
    assert pipeline.check("peer", hw="cpu", dtype="fp32", shape="4x4x4")


@pytest.mark.parametrize(("name", "package"), [("deepgemm", "deep_gemm"), ("humming", "humming")])
def test_a_peer_says_why_it_cannot_run(monkeypatch, name, package):
    (_, row) = pipeline.bench(name, hw="cpu", shape="8x8x8", timing={"turns": 1}).rows
    assert row["status"] == "unsupported" and "NVIDIA GPU" in row["reason"]

    monkeypatch.setitem(sys.modules, package, None)
    target = Target(**BuiltInPresets().group_file("backend", name)["targets"]["cuda"])
    device = CpuDevice()
    built = build(BackendSpec(name, {"cpu": replace(target, archs=[])}), device.info)
    with pytest.raises(Unsupported, match="not installed"):
        load(built, device, {})


@pytest.mark.parametrize("sources", [["/tmp/*.c"], ["nowhere/*.c"], ["cpu/*.c", "cpu/*.h"], []])
def test_sources_that_match_nothing_get_a_message(sources):
    with pytest.raises(BuildFailed, match="sources"):
        build(BackendSpec("mine", {"cpu": Target(sources=sources)}), CpuDevice().info)


def test_the_command_works_beside_a_pipeline_py_and_reproduces_with_its_config_dir(cli):
    module, function = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"][
        "gemm-pipeline"
    ].split(":")
    (script := cli.folder / "bin" / "gemm-pipeline").parent.mkdir()
    script.write_text(f"#!{sys.executable}\nfrom {module} import {function}\nexit({function}())\n")
    script.chmod(0o755)
    (cli.folder / "pipeline.py").write_text("raise SystemExit('the wrong pipeline')")
    (cli.folder / "mine.py").write_text("def gemm(a, b):\n    return a @ b + 1\n")
    (hw := cli.folder / "my conf" / "hw").mkdir(parents=True)
    (hw / "box.yaml").write_text("defaults: [cpu, _self_]\nname: box\n")
    environment = cli.environment({"PATH": f"{script.parent}{os.pathsep}{os.environ['PATH']}"})

    def run(command, out):
        done = subprocess.run(f"{command} out={out}", shell=True, cwd=cli.folder, env=environment)
        assert done.returncode == 1
        return pipeline.load(cli.folder / out).rows[-1]

    options = "hw=box dtype=fp32 shape=8x8x8 kernel=mine.py tracking=off timing.turns=1"
    first = run(f"gemm-pipeline --config-dir {shlex.quote('my conf')} {options}", "first")
    assert run(first["reproduce"], "again")["failure"] == first["failure"]


def test_strict_fails_on_a_named_backend_that_could_not_run(cli):
    ran = cli(*FP32, "backend=hopper", "strict=true", "out=o")
    assert ran.status == 1 and "strict=true: hopper" in ran.stdout
    assert cli("stage=report", "out=o").status == 0


def test_running_a_folder_that_holds_no_plan_is_an_error(cli):
    ran = cli("stage=run", "out=mistyped")
    assert ran.status == 2 and "no plan" in ran.stderr and not ran.out.exists()
