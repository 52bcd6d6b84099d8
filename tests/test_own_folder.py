"""A run never replaces a file that it did not write."""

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


def test_a_runs_folder_is_known_without_its_manifest_and_keeps_a_file_that_is_read(cli):
    first = cli("hw=cpu", "shape=4x4x4", "backend=numpy", "out=o")
    ran = cli("hw=cpu", "workload=o/results.csv", "backend=numpy", "out=o")
    assert ran.status == 2 and "would replace it" in ran.stderr
    (first.out / "manifest.json").unlink()
    require_own_folder(first.out)
