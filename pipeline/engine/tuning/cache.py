"""The winners of earlier tuning, by problem, device, library version and build."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import get_args

from pipeline.files import cache_folder, write_text
from pipeline.identity import identity, short_hash
from pipeline.problem import Problem
from pipeline.settings import Search

VERSION = 1
_EFFORT = get_args(Search)
_SEARCH_OPTIONS = ("search", "candidates")


def entry_path(
    problem: Problem, device: str, version: str, build: str, options: Mapping[str, object]
) -> Path:
    shape = {key: value for key, value in identity(problem).items() if key != "dtype"}
    settings = {key: value for key, value in options.items() if key not in _SEARCH_OPTIONS}
    name = short_hash([shape, device, version, build, settings])
    return cache_folder() / f"tuning-v{VERSION}" / f"{name}.json"


@dataclass(frozen=True)
class Winner:
    variant: str
    cut_short_at_s: float | None = None  # the budget that ended its search early


def read_entry(path: Path, search: Search, candidates: int, budget_s: float) -> Winner | None:
    """Only a search at least as wide and as long as this one can answer for it."""
    try:
        entry = json.loads(path.read_bytes())
        effort = _EFFORT.index(entry["search"]), entry["candidates"]
        winner = Winner(str(entry["variant"]), entry.get("cut_short_at_s"))
        long_enough = (winner.cut_short_at_s or math.inf) >= budget_s
        return winner if long_enough and effort >= (_EFFORT.index(search), candidates) else None
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def read_winner(path: Path, search: Search, candidates: int = 1) -> str | None:
    winner = read_entry(path, search, candidates, budget_s=0)
    return winner.variant if winner else None


def write_entry(path: Path, search: Search, candidates: int, winner: Winner) -> None:
    entry = {"schema": VERSION, "search": search, "candidates": candidates}
    write_text(path, json.dumps(entry | asdict(winner)))
