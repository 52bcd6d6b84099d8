"""From one set of options to a job for each device."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.devices.discovery import DeviceRequest
from pipeline.engine.process.runner import Runners
from pipeline.errors import UsageError
from pipeline.planning.cases import SHARED, CasePlanner
from pipeline.planning.lineup import NamedKernels, lineup
from pipeline.planning.options import Options, typed
from pipeline.presets import Presets
from pipeline.settings import Hardware, Job, Settings

# A command that reproduces one case states these itself.
STATED_BY_CASE = {
    *SHARED,
    *("hw", "device", "split", "repeat", "dtype", "shape", "batch", "groups", "init", "seed"),
    *("model", "prompt"),
    *("inputs", "workload", "tokens", "tp", "backends", "kernel", "baseline", "variant", "grid"),
}


def is_stated_by_case(key: str) -> bool:
    return key in STATED_BY_CASE or key.startswith(("dtype.", "shape.", "grid."))


def jobs_for(
    planner: CasePlanner, options: Options, given: set[str], runners: Runners, passed: NamedKernels
) -> list[Job]:
    """Only hw=auto and device=all open a device."""
    hw = _hardware(planner.presets, options, runners)
    probe = _probe(options)
    _require_valid_soak(options)
    cases = [] if probe else planner.cases(options, hw, given)
    devices = _devices(options, hw, runners)
    backends = lineup(options, hw, passed)
    jobs = []
    for turn, device in enumerate(devices):
        settings = Settings(
            hw=hw,
            device=device,
            driver=_driver(options),
            backends=backends,
            timing=options.timing,
            tune=options.tune,
            validate=options.validate,
            reference=options.reference,
            timeout_s=options.timeout_s,
            profile=options.profile,
            repeat=options.repeat,
            inputs=options.inputs and str(Path(options.inputs).expanduser().absolute()),
            metric_names=options.metric_names,
            probe=probe,
            soak=options.soak,
            soak_memory=options.soak_memory,
        )
        share = cases[turn :: len(devices)] if options.split else cases
        if options.model and not probe:  # each case has a file of its own
            jobs += [Job("", replace(settings, inputs=each.inputs), [each], []) for each in share]
        else:
            jobs.append(Job("", settings, share, []))
    return jobs


def _require_valid_soak(options: Options) -> None:
    if options.soak_memory and not options.soak:
        raise UsageError("soak_memory= goes with a burn-in, such as soak=10m.")
    if options.soak and (options.probe or not options.validate):
        raise UsageError("soak= needs validated GEMMs. Leave out probe= and validate=false.")


def _driver(options: Options) -> str | None:
    """A bare name is left for the loader to search for."""
    path = Path(options.driver or "").expanduser()
    return str(path.absolute()) if path.is_file() else options.driver


def _hardware(presets: Presets, options: Options, runners: Runners) -> Hardware:
    if options.hw.get("kind") != "auto":
        return typed(Hardware, options.hw, "hw.")
    first = 0 if options.device == "all" else next(iter(options.device), 0)
    device = runners.get(DeviceRequest("auto", first, _driver(options))).info
    files = [] if device.kind == "cpu" else presets.choices("hw")
    fitting = [
        fields
        for fields in (presets.group_file("hw", name) for name in files or ["cpu"])
        if fields["kind"] == device.kind and re.search(fields["match"] or "", device.name)
    ]
    found = max(fitting, key=lambda fields: bool(fields["match"]))
    unset: tuple[object, ...] = ("auto", None, {})
    users: dict[str, Any] = {key: value for key, value in options.hw.items() if value not in unset}
    users["peak_tflops"] = found["peak_tflops"] | options.hw["peak_tflops"]
    return typed(Hardware, found | users, "hw.")


def _devices(options: Options, hw: Hardware, runners: Runners) -> list[int]:
    if options.device == "all":
        return list(range(runners.get(DeviceRequest(hw.kind, 0, _driver(options))).info.count))
    if not options.device:
        raise UsageError("device= is empty. Give a GPU's number, a list of them, or all.")
    return list(dict.fromkeys(options.device))


def _probe(options: Options) -> dict[str, Any] | None:
    if not options.probe:
        if options.recording:
            raise UsageError("recording= goes with probe=replay.")
        return None
    from pipeline.probes import ProbeSettings

    recording = options.recording and str(Path(options.recording).expanduser().absolute())
    fields = options.probe | {"seed": options.seed, "recording": recording}
    typed(ProbeSettings, fields, "probe.")
    return fields
