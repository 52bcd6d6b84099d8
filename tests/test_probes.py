"""The probes from the command line: on models, on recordings, and through a mock CUDA driver."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from pipeline.errors import UsageError
from pipeline.probes.recording import read_recording

DATA = Path(__file__).parent / "data" / "probes"
H100 = DATA / "h100.npz"
DIFFERENCE = re.compile(
    r"case \d+, row \d+, column \d+: got 0x[0-9a-f]{4} .* expected 0x[0-9a-f]{4}"
)
TABLE = ("block", "alignment bits", "rounding", "subnormals", "accumulator bits")


@pytest.fixture(scope="module")
def mocks(tmp_path_factory):
    """A folder laid out as ROCm's, with a CUDA layer beside it."""
    folder = tmp_path_factory.mktemp("mocks")
    (folder / "lib").mkdir()
    for source, library in (("mock_cuda.c", "layer.so"), ("mock_hip.c", "lib/libamdhip64.so")):
        command = ["cc", "-O1", "-shared", "-fPIC", DATA / source, "-o", folder / library]
        subprocess.run(command, check=True)
    return folder


@pytest.fixture
def layer(cli, mocks):
    def run(*arguments, fault="", hip_at="0000:fe:00.0"):
        env = {"MOCK_FAULT": fault, "MOCK_HIP_PCI": hip_at, "ROCM_PATH": str(mocks)}
        return cli(*arguments, f"driver={mocks / 'layer.so'}", env=env)

    return run


def refused(ran, words):
    return ran.status == 2 and words in ran.output and "Traceback" not in ran.output


def table(ran):
    return {row["instruction"]: [row["properties"].get(key) for key in TABLE] for row in ran.rows}


def test_f16_mma_tolerates_what_the_model_predicts_unless_strict(cli):
    ran = cli("hw=cpu", "probe=f16_mma")
    (row,) = ran.rows
    assert (ran.status, row["status"], row["model"], row["simulated"]) == (0, "ok", "H100", True)
    assert row["elements"] == 512 * 16 * 8 and 0 < row["differing"] < 20
    assert "H100 model" in ran.stdout and DIFFERENCE.search(ran.stdout)
    assert "Simulated" in ran.stdout and "Remarks" not in ran.stdout
    assert cli("hw=cpu", "probe=f16_mma", "probe.strict=true").status == 1


def test_f16_mma_fails_a_unit_that_loses_the_small_term(cli):
    ran = cli("hw=cpu", "probe=f16_mma", "probe.model=a100")
    assert ran.status == 1 and ran.rows[0]["properties"]["unpredicted"] == "0"
    assert len(DIFFERENCE.findall(ran.stdout)) == 8


def test_f16_mma_on_the_emulated_wmma_kernel(cli):
    (row,) = cli("hw=cpu", "probe=f16_mma", "probe.model=wmma_emulator").rows
    assert (row["instruction"], row["differing"], row["simulated"]) == ("wmma_f16_f16", 0, True)


def test_a_correct_layer_passes(layer):
    ran = layer("probe=f16_mma", "probe.strict=true")
    (row,) = ran.rows
    assert (ran.status, row["differing"], row["simulated"]) == (0, 0, False)
    assert row["device"] == "Mock layer"


def test_one_wrong_output_is_found_where_it_is(layer):
    ran = layer("probe=f16_mma", fault="one")
    assert ran.status == 1 and ran.rows[0]["differing"] == 1
    assert "case 300, row 9, column 5" in ran.stdout


def test_a_layer_that_writes_nothing_is_wrong_everywhere(layer):
    ran = layer("probe=f16_mma", fault="idle")
    assert ran.status == 1 and ran.rows[0]["differing"] == ran.rows[0]["elements"]


@pytest.mark.parametrize(
    ("conditions", "words"),
    [
        ({"fault": "compile"}, "did not compile"),
        ({"fault": "launch"}, "cuLaunchKernel"),
        ({"fault": "turing"}, "needs sm_80"),
        ({"hip_at": "0000:03:00.0"}, "PCI address"),
    ],
)
def test_failing_to_run_is_status_2(layer, conditions, words):
    ran = layer("probe=f16_mma", **conditions)
    assert refused(ran, words), ran.output


def test_numerics_finds_how_a_layer_adds(layer):
    chosen = "probe.instructions=[mma_f16_f16,mma_bf16_f32,wgmma_f16_f16]"
    ran = layer("probe=numerics", chosen, "probe.cases=4")
    assert [row["status"] for row in ran.rows] == ["ok", "unsupported", "unsupported"]
    assert table(ran)["mma_f16_f16"] == ["16", "all", "nearest even", "kept", "11"]
    ran = layer("probe=numerics", "probe.instructions=mma_f16_f16", "probe.cases=4", fault="narrow")
    assert table(ran)["mma_f16_f16"][0] == "1"


def test_numerics_fails_a_unit_that_no_model_fits(layer):
    ran = layer("probe=numerics", "probe.instructions=mma_f16_f16", "probe.cases=80", fault="one")
    assert (ran.status, ran.rows[0]["differing"], ran.rows[0]["model"]) == (1, 1, None)


def check_h100_table(ran):
    assert ran.status == 0 and {row["differing"] for row in ran.rows} == {0}, ran.output
    assert all("H100" in row["model"] for row in ran.rows)
    found = table(ran)
    assert found["wgmma_bf16_f32"] == ["16", "25", "toward zero", "kept", "24"]
    assert found["mma_tf32_f32"] == ["8", "25", "toward zero", "kept", "24"]
    assert found["mma_f16_f16"] == ["16", "25", "nearest even", "kept", "11"]
    assert found["wgmma_e4m3_f32"] == ["32", "13", "toward zero", "kept", "14"]
    assert found["mma_e4m3_f32"] == ["16, by 2s, C last", "25", "toward zero", "kept", "24"]


def test_numerics_stage_by_stage_and_its_recording_replays(cli):
    options = ("hw=cpu", "probe=numerics", "probe.cases=4", "out=staged")
    for stage in ("generate", "run", "validate", "report"):
        ran = cli(f"stage={stage}", *(options if stage == "generate" else options[-1:]))
        assert ran.status == 0, ran.output
    check_h100_table(ran)
    again = cli("probe=replay", f"recording={ran.out / ran.rows[0]['artifacts']['recording']}")
    assert again.status == 0 and len(again.rows) == len(ran.rows) == 19


def test_replay_names_the_model_and_finds_one_flipped_bit(cli, tmp_path):
    arrays = dict(np.load(H100))
    arrays["wgmma_e4m3_f32.d"][2, 5, 7] ^= 1
    np.savez(tmp_path / "flipped.npz", **arrays)
    ran = cli("probe=replay", "recording=flipped.npz")
    rows = {row["instruction"]: row for row in ran.rows}
    flipped = rows.pop("wgmma_e4m3_f32")
    assert (ran.status, flipped["status"], flipped["differing"]) == (1, "wrong", 1)
    assert "no known model" in ran.stdout and "case 2, row 5, column 7" in ran.stdout
    assert len(rows) == 11
    assert all(row["differing"] == 0 and "H100" in row["model"] for row in rows.values())


def test_replay_reads_single_dot_products_and_keeps_its_own_copy(cli, tmp_path):
    tiles = np.load(H100)
    a, b, c, d = (tiles[f"mma_bf16_f32.{key}"] for key in "abcd")
    c, d = (each.diagonal(0, 1, 2).ravel() for each in (c, d))
    dots = {"a": a[:, :8].reshape(-1, 16), "b": b.reshape(-1, 16), "c_f32": c, "d_f32": d}
    np.savez(tmp_path / "dots.npz", **{f"bf16.{key}": array for key, array in dots.items()})
    ran = cli("probe=replay", "recording=dots.npz", "out=first")
    assert [(row["instruction"], row["elements"]) for row in ran.rows] == [("bf16_f32", 24)]
    (tmp_path / "dots.npz").unlink()
    shutil.move(tmp_path / "first", tmp_path / "moved")
    assert cli("stage=validate", "out=moved").status == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mma_f16_f32.a": None}, "no array mma_f16_f32.a"),
        ({"mma_f16_f32.a": np.zeros((3, 16, 16))}, "raw bits as uint16"),
        ({"mma_f16_f32.b": np.zeros((3, 8, 4), np.uint16)}, "the shapes"),
        ({"mma_f7_f32.d": np.zeros(1)}, "unknown type"),
        ({"other": np.array([{}])}, "not an .npz file of numbers"),
        ({"schema": 99}, "Upgrade"),
        ({"other": np.zeros(2**27, np.uint8)}, "limit of 128 MiB"),
    ],
)
def test_a_bad_recording_gets_a_message(tmp_path, change, message):
    arrays = {key: each for key, each in (dict(np.load(H100)) | change).items() if each is not None}
    np.savez_compressed(tmp_path / "bad.npz", **arrays)
    with pytest.raises(UsageError, match=message):
        read_recording(tmp_path / "bad.npz")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["probe=replay"], "recording=FILE.npz"),
        (["probe=replay", "recording=cut.npz"], "cut off"),
        (["probe=f16_mma", "hw=cpu", "probe.model=H1000"], "Choose from V100"),
        (["probe=f16_mma", "hw=cpu", "probe.model=MI300"], "no such instruction"),
        (["probe=f16_mma", "driver=cut.npz"], "not a working CUDA driver"),
    ],
)
def test_bad_options_are_status_2(cli, tmp_path, arguments, words):
    (tmp_path / "cut.npz").write_bytes(H100.read_bytes()[:5000])
    ran = cli(*arguments)
    assert refused(ran, words), ran.output


@pytest.mark.gpu
def test_the_gpus_instructions_all_have_a_model(cli):
    (row,) = cli("probe=f16_mma").rows
    assert row["properties"]["unpredicted"] == "0" and not row["simulated"]
    ran = cli("probe=numerics")
    assert ran.status == 0, ran.output
    if re.search("H[12]00", row["device"]):
        assert row["status"] == "ok"
        check_h100_table(ran)
