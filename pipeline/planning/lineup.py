"""Which backends a job runs: the baseline, those named, and the user's own files."""

import shlex
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.errors import UsageError
from pipeline.planning.options import Options, typed
from pipeline.problem import Precision
from pipeline.settings import USUAL_FUNCTION, BackendSpec, Hardware, Target

ANY_DEVICE = ("cpu", "cuda", "hip")
DEVICES_BY_SUFFIX = {
    ".py": ANY_DEVICE,
    ".so": ANY_DEVICE,
    ".c": ("cpu",),
    ".cpp": ("cpu",),
    ".cu": ("cuda",),
    ".hip": ("hip",),
}
LARGEST_SOURCE_BYTES = 64 << 20


def lineup(options: Options, hw: Hardware) -> list[BackendSpec]:
    """The baseline first."""
    known = {name: _built_in(name, fields) for name, fields in options.backend.items()}
    kernels = _kernels(options)
    for spec in kernels:
        if spec.name in known:
            raise UsageError(
                f"A kernel file would be called {spec.name}, like a backend. Rename it."
            )
        known[spec.name] = spec
    named = options.backends
    if named is None:
        named = [] if kernels else hw.backends
    baseline = options.baseline or hw.baseline
    names = list(dict.fromkeys([baseline, *named, *(spec.name for spec in kernels)]))
    for name in names:
        if name not in known:
            key = "baseline" if name == options.baseline else "backend"
            raise UsageError(f"{key}={name} is unknown. Choose from {', '.join(known)}.")
    specs = [known[name] for name in names]
    if options.variant:
        pinned = range(len(specs) > 1, len(specs))
        specs = [
            replace(s, variant=options.variant) if i in pinned else s for i, s in enumerate(specs)
        ]
    return specs


def _built_in(name: str, fields: dict[str, Any]) -> BackendSpec:
    own: dict[str, Any] = {
        key: fields[key] for key in ("targets", "variant", "search") if key in fields
    }
    if own.get("variant") is not None:
        own["variant"] = str(own["variant"])
    options = {key: value for key, value in fields.items() if key not in own}
    spec = {"name": name, "options": options} | own
    return typed(BackendSpec, spec, f"backend.{name}.")


def _kernels(options: Options) -> list[BackendSpec]:
    files = list(dict.fromkeys(map(_file_and_function, options.kernel or [])))
    try:
        flags = [flag for each in options.compile.flags for flag in shlex.split(each)]
        Precision().lowered(declared := " ".join(options.precision or []))
    except ValueError as error:
        raise UsageError(f"precision= or compile.flags=: {error}.") from error
    for folder in map(Path, options.compile.include):
        if not folder.expanduser().is_dir():
            raise UsageError(f"compile.include: {folder} is not a folder.")
        flags.append(f"-I{folder.expanduser().absolute()}")
    if (flags or declared) and not files:
        raise UsageError("precision= and compile.* apply only to kernel= files, and there is none.")
    return [
        BackendSpec(
            name,
            {
                kind: Target(file=str(path), function=function, flags=flags, precision=declared)
                for kind in DEVICES_BY_SUFFIX[path.suffix]
            },
        )
        for name, (path, function) in zip(_names(files), files, strict=True)
    ]


def _file_and_function(text: str) -> tuple[Path, str]:
    file, colon, function = text.rpartition(":")
    if not (colon and function.isidentifier()):
        file, function = text, USUAL_FUNCTION
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        raise UsageError(f"kernel={file}: there is no such file.")
    if path.suffix not in DEVICES_BY_SUFFIX:
        raise UsageError(f"kernel={file} must end in one of {', '.join(DEVICES_BY_SUFFIX)}.")
    if path.suffix != ".so" and path.stat().st_size > LARGEST_SOURCE_BYTES:
        raise UsageError(f"kernel={file} is larger than 64 MiB, which is the limit for a source.")
    return path, function


def _names(files: list[tuple[Path, str]]) -> list[str]:
    """Stems, and where two files share one, the first of these that tells them apart."""
    forms = [
        [path.stem, f"{path.stem}:{function}", path.name, f"{path.parent.name}/{path.stem}"]
        for path, function in files
    ]
    counts = Counter(form for each in forms for form in each)
    return [
        next((form for form in each if counts[form] == 1), f"{path}:{function}")
        for each, (path, function) in zip(forms, files, strict=True)
    ]
