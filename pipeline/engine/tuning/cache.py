"""The winners of earlier tuning, by problem, device, library version and build."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import get_args

from pipeline.files import cache_folder, write_text
from pipeline.problem import Problem
from pipeline.problem.gemm import short_hash
from pipeline.settings import Search

VERSION = 1
_EFFORT = get_args(Search)
_SEARCH_OPTIONS = ("search", "candidates")


def entry_path(
    problem: Problem, device: str, version: str, build: str, options: Mapping[str, object]
) -> Path:
    shape = {key: value for key, value in asdict(problem).items() if key != "dtype"}
    settings = {key: value for key, value in options.items() if key not in _SEARCH_OPTIONS}
    name = short_hash([shape, device, version, build, settings])
    return cache_folder() / f"tuning-v{VERSION}" / f"{name}.json"


def read_winner(path: Path, search: Search, candidates: int = 1) -> str | None:
    """Only a search at least as wide as this one can answer for it."""
    try:
        entry = json.loads(path.read_bytes())
        effort = _EFFORT.index(entry["search"]), entry["candidates"]
        wide_enough = effort >= (_EFFORT.index(search), candidates)
        return str(entry["variant"]) if wide_enough else None
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def write_winner(path: Path, search: Search, candidates: int, variant: str) -> None:
    entry = {"schema": VERSION, "search": search, "candidates": candidates, "variant": variant}
    write_text(path, json.dumps(entry))
