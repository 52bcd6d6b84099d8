"""The settings of a run, under the names that the command line gives them."""

from collections.abc import Iterator
from dataclasses import asdict, fields

from pipeline.records.runs import Manifest
from pipeline.reporting.model.labels import grouped
from pipeline.settings import USUAL_FUNCTION, BackendSpec, Settings


def settings_of(manifest: Manifest) -> dict[str, str]:
    """A key that a sweep varied lists its values. The cases are no part of it."""
    pairs = dict.fromkeys(
        (key, _text(value))
        for job in manifest.jobs
        for key, value in _named(job.settings)
        if value not in (None, "", [])
    )
    by_key = grouped(pairs, lambda pair: pair[0])
    return {key: ",".join(value for _, value in same) for key, same in by_key.items()}


def _named(settings: Settings) -> Iterator[tuple[str, object]]:
    yield "hw", settings.hw.name
    yield "baseline", settings.baseline if settings.backends else None
    yield "backend", list(dict.fromkeys(spec.kernel_name for spec in settings.backends))
    yield "timing", settings.timing.mode
    for group, values in ("timing", settings.timing), ("tune", settings.tune):
        yield from ((f"{group}.{key}", v) for key, v in asdict(values).items() if key != "mode")
    for field in fields(settings):
        if isinstance(value := getattr(settings, field.name), str | int | float):
            yield field.name, value
    for spec in settings.backends:
        for key, value in _of_backend(spec, settings.hw.kind).items():
            yield f"backend.{spec.kernel_name}.{key}", value


def _of_backend(spec: BackendSpec, kind: str) -> dict[str, object]:
    found: dict[str, object] = {"variant": spec.variant, "search": spec.search, **spec.options}
    found |= {f"grid.{axis}": value for axis, value in spec.grid.items()}
    if target := spec.targets.get(kind):
        found |= {"file": target.file, "flags": target.flags, "precision": target.precision}
        found["signature"] = target.signature
        found["function"] = None if target.function == USUAL_FUNCTION else target.function
    return found


def _text(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(str, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)
