"""A run never replaces a file that it did not write."""

import shutil
from pathlib import Path

import pytest

from pipeline.errors import UsageError
from pipeline.records.ownership import OUR_NAMES, require_own_folder
from pipeline.reporting.compare.report import FILES
from pipeline.reporting.export import REPORT_FILES


def test_every_report_is_among_our_names():
    assert {*FILES, *REPORT_FILES} <= set(OUR_NAMES)


@pytest.mark.parametrize("name", [*OUR_NAMES, ".lock"])
def test_a_users_file_by_one_of_our_names_is_refused(tmp_path, name):
    (tmp_path / "notes.txt").write_text("mine")
    require_own_folder(tmp_path)
    (tmp_path / name).write_text("{}")
    with pytest.raises(UsageError, match=f"holds {name}"):
        require_own_folder(tmp_path)


def test_the_command_line_leaves_a_users_folder_as_it_was(cli):
    mine = {"report.md": "# Mine", "results.csv": "m,n,k\n4,4,4\n", "metrics.json": "{}"}
    for name, text in mine.items():
        (cli.folder / name).write_text(text)
    ran = cli("hw=cpu", "workload=results.csv", "out=.")
    assert ran.status == 2 and "results.csv, report.md, metrics.json" in ran.stderr
    assert {path.name: path.read_text() for path in cli.folder.iterdir()} == mine


def test_a_runs_folder_keeps_what_the_user_has_added_or_gives_as_input(tmp_path):
    out = shutil.copytree(Path(__file__).parent / "data/run-v1", tmp_path / "o")
    (out / "results.csv").write_text("m,n,k\n4,4,4\n")
    require_own_folder(out)
    with pytest.raises(UsageError, match="would replace it"):
        require_own_folder(out, [out / "cases/../results.csv"])

    (out / "metrics.json").write_text('{"loss": 0.1}')
    with pytest.raises(UsageError, match=r"holds metrics\.json,"):
        require_own_folder(out)
    (out / "metrics.json").write_text('{"cublaslt-gemm/bf16_0_4_4_4_flops": 0.1}')
    (out / "manifest.json").rename(tmp_path / "manifest.json")
    require_own_folder(out)  # its cases still tell

    (tmp_path / "report.md").write_text("saved after stage=plan")
    with pytest.raises(UsageError, match=r"holds report\.md,"):
        require_own_folder(tmp_path)
