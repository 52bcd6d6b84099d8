"""The user's own kernels: files, and functions that are already in memory."""

import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from pipeline.backends.user_code.in_memory import InMemory
from pipeline.backends.user_code.signature import AS_LINEAR, parse_signature
from pipeline.errors import UsageError
from pipeline.planning.options import Options
from pipeline.problem import Precision
from pipeline.settings import USUAL_FUNCTION, BackendSpec, Target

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


def name_files(texts: list[str]) -> dict[str, str]:
    """A name for each distinct FILE or FILE:function."""
    files = {_file_and_function(text): text for text in texts}
    return dict(zip(_names(list(files)), files.values(), strict=True))


def users_specs(options: Options, kernels: Mapping[str, str | InMemory]) -> list[BackendSpec]:
    shared = _shared_settings(options)
    if not kernels and (shared != Target() or options.grid):
        raise UsageError(
            "precision=, signature=, grid=, arrays= and compile.* apply only to kernel= files, "
            "and there is none."
        )
    is_linear = shared.signature == [AS_LINEAR]
    for_python, for_c = (shared.signature, []) if is_linear else ([], shared.signature)
    specs = []
    for name, kernel in kernels.items():
        kinds: tuple[str, ...] = ANY_DEVICE
        if isinstance(kernel, InMemory):
            target = replace(shared, in_memory=kernel, signature=for_python, flags=[])
        else:
            path, function = _file_and_function(kernel)
            kinds = DEVICES_BY_SUFFIX[_suffix(path)]
            signature = for_python if path.suffix == ".py" else for_c
            target = replace(shared, file=str(path), function=function, signature=signature)
        specs.append(BackendSpec(name, dict.fromkeys(kinds, target), is_named=True))
    return specs


def _shared_settings(options: Options) -> Target:
    try:
        flags = [flag for each in options.compile.flags for flag in shlex.split(each)]
        Precision().lowered(declared := " ".join(options.precision or []))
    except ValueError as error:
        raise UsageError(f"precision= or compile.flags=: {error}.") from error
    try:
        if (signature := options.signature or []) != [AS_LINEAR]:
            parse_signature(signature)
    except ValueError as error:
        raise UsageError(f"signature=: {error}.") from error
    for folder in map(Path, options.compile.include):
        if not folder.expanduser().is_dir():
            raise UsageError(f"compile.include: {folder} is not a folder.")
        flags.append(f"-I{folder.expanduser().absolute()}")
    return Target(flags=flags, precision=declared, signature=signature, arrays=options.arrays)


def _suffix(path: Path) -> str:
    """A library's name may go on with its version, as libopenblas.so.0 does."""
    return ".so" if ".so" in path.suffixes and path.suffix[1:].isdecimal() else path.suffix


def _file_and_function(text: str) -> tuple[Path, str]:
    file, colon, function = text.rpartition(":")
    if not (colon and function.isidentifier()):
        file, function = text, USUAL_FUNCTION
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        raise UsageError(f"kernel={file}: there is no such file.")
    if _suffix(path) not in DEVICES_BY_SUFFIX:
        raise UsageError(f"kernel={file} must end in one of {', '.join(DEVICES_BY_SUFFIX)}.")
    if _suffix(path) != ".so" and path.stat().st_size > LARGEST_SOURCE_BYTES:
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
