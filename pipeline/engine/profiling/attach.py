"""Attaching a profile to each of a case's measurements."""

from pipeline.backends.loading import build
from pipeline.engine.checking.judge import tensors_name
from pipeline.engine.preflight import device_request
from pipeline.engine.profiling.launch import ProfiledLaunch
from pipeline.engine.profiling.profilers import MARKER_FLAGS, profile_launch
from pipeline.engine.task import CaseTask, options_for
from pipeline.errors import BuildFailed
from pipeline.records.device import DeviceInfo
from pipeline.records.runs import Measurement

WARMUP_LAUNCHES = 3


def attach_profiles(task: CaseTask, measurements: list[Measurement], device: DeviceInfo) -> None:
    settings, built = task.settings, {each.spec.name: each for each in task.backends}
    assert settings.profile and task.folder
    # The sanitizer has most to say about a kernel that failed.
    wanted = (None, "wrong", "crashed") if settings.profile == "sanitizer" else (None,)
    for record in measurements:
        if record.stand_in or record.stopped not in wanted:
            continue
        backend = built[record.backend]
        if flag := MARKER_FLAGS.get(settings.profile):
            if backend.compiler is None or record.backend == settings.hw.baseline:
                continue  # nothing that could be rebuilt with markers
            try:
                backend = build(backend.spec, device, [flag])
            except BuildFailed as error:
                record.reason = f"the build with {flag} failed:\n{error}"
                continue
        launch = ProfiledLaunch(
            device_request(settings),
            backend,
            options_for(backend.spec, settings),
            record.variant or backend.spec.variant,
            task.case,
            settings.inputs,
            WARMUP_LAUNCHES,
            timeline=None,
        )
        folder = task.folder / f"profile-{tensors_name(record)}"
        found = profile_launch(settings.profile, launch, folder, settings.timeout_s)
        record.counters = found.counters
        record.artifacts = {
            name: str(path.relative_to(task.folder)) for name, path in found.artifacts.items()
        }
        record.reason = "\n".join(filter(None, (record.reason, found.fault, found.note))) or None
        if found.fault:
            record.stopped = record.stopped or "wrong"
