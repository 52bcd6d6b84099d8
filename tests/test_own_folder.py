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
