"""Which backends a job runs: the baseline, those named, and the user's own kernels."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any

from pipeline.backends.plugins import installed_plugins
from pipeline.backends.user_code.in_memory import InMemory
from pipeline.errors import UsageError
from pipeline.planning.grid import expand_grid
from pipeline.planning.kernels import ANY_DEVICE, name_files, users_specs
from pipeline.planning.options import Options, typed
from pipeline.settings import BackendSpec, Hardware


@dataclass(frozen=True)
class NamedKernels:
    """What a Python caller passes, under names of its own choice."""

    own: Mapping[str, str | InMemory] = field(default_factory=dict)  # files and functions
    aliases: Mapping[str, str] = field(default_factory=dict)  # of backends


def lineup(options: Options, hw: Hardware, passed: NamedKernels) -> list[BackendSpec]:
    """The baseline first."""
    files = name_files(options.kernel or [])
    if clashes := files.keys() & {*options.backend, *passed.own, *passed.aliases}:
        raise UsageError(
            f"A kernel file would be called {min(clashes)}, like a backend. Rename it."
        )
    users = expand_grid(users_specs(options, {**passed.own, **files}), options.grid or {})
    own = [*passed.aliases, *(spec.kernel_name for spec in users)]
    named = options.backends if options.backends is not None else [] if own else _usual(hw)
    baseline = options.baseline or hw.baseline
    if baseline not in own:
        baseline = next((a for a, name in passed.aliases.items() if name == baseline), baseline)

    specs = []
    for name in dict.fromkeys([baseline, *named, *own]):
        if points := [spec for spec in users if spec.kernel_name == name]:
            specs += points
            continue
        key = "baseline" if name == options.baseline and name not in own else "backend"
        spec = _backend(
            passed.aliases.get(name, name), options, key, [s.kernel_name for s in users]
        )
        specs.append(replace(spec, name=name, is_named=name in (*(options.backends or []), *own)))
    if options.variant:
        rivals = {spec.kernel_name for spec in specs} - {baseline} or {baseline}
        specs = [
            replace(spec, variant=options.variant) if spec.kernel_name in rivals else spec
            for spec in specs
        ]
    return specs


def _usual(hw: Hardware) -> list[str]:
    """numpy has no bf16 or int8 kernel to beat, and torch has. But it takes seconds to import."""
    wants_torch = hw.kind == "cpu" and not os.environ.get("GEMM_PIPELINE_SKIP_TORCH")
    return [*hw.backends, "torch"] if wants_torch and find_spec("torch") else hw.backends


def _backend(name: str, options: Options, key: str, own: list[str]) -> BackendSpec:
    """From its file in conf/backend/, or from an installed package."""
    fields = options.backend.get(name, {})
    if "targets" not in fields:
        if name not in (plugins := installed_plugins()):
            files = [each for each, its in options.backend.items() if "targets" in its]
            choices = ", ".join(dict.fromkeys([*files, *plugins, *own]))
            raise UsageError(f"{key}={name} is unknown. Choose from {choices}.")
        fields = fields | {"targets": {kind: {"entry_point": name} for kind in ANY_DEVICE}}
    spec: dict[str, Any] = {k: fields[k] for k in ("targets", "variant", "search") if k in fields}
    if spec.get("variant") is not None:
        spec["variant"] = str(spec["variant"])
    rest = {key: value for key, value in fields.items() if key not in spec}
    return typed(BackendSpec, {"name": name, "options": rest} | spec, f"backend.{name}.")
