"""Composing conf/ with overrides, and expanding a sweep."""

import difflib
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_module
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline import CONF
from pipeline.errors import UsageError
from pipeline.planning.options import Options, not_a_list, typed
from pipeline.reporting.reproduce import quoted

CONFIG_MODULE = "pipeline.conf"
MOST_JOBS = 10_000
PATH_KEYS = (
    *("out", "base", "merge", "runs", "rules"),
    *("kernel", "workload", "inputs", "recording", "driver"),
)
TEXT_KEYS = (
    *PATH_KEYS,
    "tracking_uri",
    "compile.include",
    "compile.flags",
    "precision",
    "signature",
)

# These say what to do with a folder. The others, Hydra's own aside, say what is measured in it.
COMMAND_KEYS = (
    *("stage", "out", "merge", "base", "runs", "rules", "compare", "strict"),
    *("tracking", "tracking_uri", "tracking_experiment"),
)

# Groups on the command line, and plain keys underneath: a size is no file, and every backend's
# file is loaded so that its options can be set whether or not it is named.
RENAMED = {"shape": "shape.sizes", "backend": "backends"}

# Hydra would merge a list of these groups' files, and the last would win without a word.
SINGLE_GROUPS = ("hw", "dtype", "timing", "probe")
LIST_KEYS = ("shape", "backend", "device", "groups", "tokens", "probe.instructions")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def is_measuring(override: str) -> bool:
    return re.split("[./]", key_of(override))[0] not in (*COMMAND_KEYS, "hydra")


def for_hydra(override: str, multirun: bool) -> str:
    """Paths and flags are text, whatever Hydra's grammar would make of their characters."""
    prefixed, equals, value = override.partition("=")
    key = key_of(override)
    if not equals and not override.startswith("~"):
        raise UsageError(f"{override!r} is not an option. Write KEY=VALUE; --help lists the keys.")
    if key in TEXT_KEYS and not re.search(r"""^['"]|^null$|^\[.*['"].*\]$""", value):
        is_list = value.startswith("[") and value.endswith("]")
        if is_list or (multirun and key not in ("out", "base")):
            items = (value[1:-1] if is_list else value).split(",")
            value = ",".join(quoted(item.strip()) for item in items if item.strip())
            value = f"[{value}]" if is_list else value
        else:
            value = quoted(value)
    if key == "shape":
        value = value.replace("×", "x")
    return f"{RENAMED.get(key, prefixed)}{equals}{value}"


class Composer:
    def __init__(self, config_dir: Path | None) -> None:
        self._folders = [CONF, *([config_dir] if config_dir else [])]
        self.fixed = [f"backend=[{','.join(self.choices('backend'))}]"]
        if config_dir:
            self.fixed.append(f"hydra.searchpath=[{quoted(f'file://{config_dir}')}]")
        self._composed: dict[tuple[str, ...], DictConfig] = {}

    def choices(self, group: str) -> list[str]:
        return sorted(
            {path.stem for each in self._folders for path in each.glob(f"{group}/*.yaml")}
        )

    def group_file(self, group: str, name: str) -> Any:
        """One file of a group, with whatever it inherits."""
        with self._hydra():
            # As an override, because Hydra looks for a primary config in conf/ alone.
            composed = compose(None, [*self.fixed[1:], f"+{group}={quoted(name)}"])
            return _plain(composed).get(group, {})

    def options(self, overrides: list[str]) -> Options:
        composed = self._compose(overrides)
        with _explained():
            fields = {key: _plain(composed[key]) for key in composed if key != "hydra"}
        return typed(Options, fields)

    def launcher(self, overrides: list[str]) -> str | None:
        """The name of a launcher other than Hydra's own, if one was chosen."""
        name: str = self._compose(overrides).hydra.runtime.choices["hydra/launcher"]
        return None if name == "basic" else name

    def expand(self, overrides: list[str], multirun: bool) -> list[list[str]]:
        """The overrides of each job. An experiment's own sweep needs no -m."""
        overrides = [for_hydra(each, multirun) for each in overrides]
        axes = [self._values(each, multirun) for each in overrides]
        swept = self._compose([axis[0] for axis in axes]).hydra.sweeper.get("params") or {}
        given = {key_of(each) for each in overrides}
        saved = [for_hydra(f"{key}={value}", True) for key, value in swept.items()]
        axes += [self._values(each, True) for each in saved if key_of(each) not in given]
        if (count := math.prod(map(len, axes))) > MOST_JOBS:
            raise UsageError(f"That sweep has {count:,} jobs, and the limit is {MOST_JOBS:,}.")
        jobs: list[list[str]] = [[]]
        for axis in axes:
            jobs = [[*job, value] for job in jobs for value in axis]
        return jobs

    def _values(self, override: str, multirun: bool) -> list[str]:
        parsed = _parse(override)
        name = next(
            (old for old, new in RENAMED.items() if new == key_of(override)), key_of(override)
        )
        if not parsed.is_sweep_override():
            if name in SINGLE_GROUPS and isinstance(items := parsed.value(), list) and items[1:]:
                raise not_a_list(name, items)
            return [override]
        if not multirun:
            as_list = f", or for a list write '{name}=[a,b]'" if name in LIST_KEYS else ""
            raise UsageError(f"{name} has several values, which makes a sweep. Add -m{as_list}.")
        if isinstance(glob := parsed.value(), Glob):
            values = glob.filter(self.choices(name))
        elif parsed.is_discrete_sweep():
            values = list(islice(parsed.sweep_string_iterator(), MOST_JOBS + 1))
        else:
            values = []
        if not values:
            raise UsageError(f"{override} gives no list of values to sweep.")
        return [f"{parsed.get_key_element()}={value}" for value in values]

    def _compose(self, overrides: list[str]) -> DictConfig:
        if (key := tuple(overrides)) not in self._composed:
            with self._hydra():
                composed = compose("config", [*self.fixed, *overrides], return_hydra_config=True)
            self._composed = {key: composed}
        return self._composed[key]

    @contextmanager
    def _hydra(self) -> Iterator[None]:
        with initialize_config_module(CONFIG_MODULE, version_base="1.3"), _explained():
            yield


def _plain(node: object) -> Any:
    return OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node


def _parse(override: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([override])[0]
    except HydraException as error:
        raise UsageError(
            f"{override} cannot be read ({str(error).splitlines()[0]}). Put a value with unusual "
            "characters in quotes: \"key='value'\"."
        ) from error


@contextmanager
def _explained() -> Iterator[None]:
    """Hydra's errors, in the terms of our command line."""
    try:
        yield
    except MissingConfigException as error:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        choices = ", ".join(error.options or [])
        raise UsageError(f"{group}={name} is unknown. Choose from {choices}.") from error
    except yaml.YAMLError as error:
        raise UsageError(f"This is not valid YAML: {' '.join(str(error).split())}") from error
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        first = str(error).strip().splitlines()[0]
        if not (unknown := re.match(r"Could not override '(.*?)'", first)):
            raise UsageError(f"The options do not fit together: {first}") from error
        if unknown[1] == "experiment":
            raise UsageError("An experiment is added with a plus: +experiment=NAME.") from error
        known = [] if "." in unknown[1] else [*Options.__dataclass_fields__]
        close = difflib.get_close_matches(unknown[1].lower(), known, n=1)
        fix = f"Did you mean {close[0]}?" if close else "--cfg job lists those of this job."
        raise UsageError(f"{unknown[1]} is not an option. {fix}") from error
