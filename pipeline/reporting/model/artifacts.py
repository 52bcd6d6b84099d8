"""The files that results point to."""

from pathlib import Path

from pipeline.records.results import Row


def artifacts_of(row: Row, folder: Path) -> dict[str, Path]:
    """Those that exist. A folder from elsewhere must not make us read or upload other files."""
    root = folder.resolve() if row.artifacts else folder
    paths = {name: (root / relative).resolve() for name, relative in row.artifacts.items()}
    return {name: path for name, path in paths.items() if root in path.parents and path.exists()}
