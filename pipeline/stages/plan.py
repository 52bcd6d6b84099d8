"""`plan`: write down what is to be measured. It runs nothing."""

import shlex
import shutil
import uuid
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pipeline.files import write_text
from pipeline.records.folder import CASES_FILE, MANIFEST_FILE, adapter, read_manifest, write_record
from pipeline.records.results import RESULTS_FILE, CaseRow
from pipeline.records.runs import Manifest
from pipeline.settings import Job, PlannedCase


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _remove_reports(out: Path) -> None:
    from pipeline.reporting.export import REPORT_FILES

    for name in REPORT_FILES:
        (out / name).unlink(missing_ok=True)


def plan(
    out: Path, jobs: list[Job], overrides: list[str], multirun: bool, notes: list[str]
) -> Manifest:
    earlier = read_manifest(out)
    if earlier and _contents(earlier.jobs) - _contents(jobs) and (out / RESULTS_FILE).exists():
        kept = out / "earlier" / f"results-{datetime.now():%Y%m%d-%H%M%S-%f}.jsonl"
        kept.parent.mkdir(exist_ok=True)
        shutil.move(out / RESULTS_FILE, kept)
        _remove_reports(out)
        notes = [*notes, f"This folder held other measurements. They are in earlier/{kept.name}."]
    manifest = Manifest(
        id=earlier.id if earlier else uuid.uuid4().hex,
        created=earlier.created if earlier else now(),
        overrides=overrides,
        multirun=multirun,
        jobs=jobs,
        notes=notes,
    )
    distinct = {planned.id: planned for job in jobs for planned in job.cases}
    rows = (adapter(CaseRow).dump_json(CaseRow(**case_fields(each))) for each in distinct.values())
    write_text(out / CASES_FILE, "".join(row.decode() + "\n" for row in rows))
    write_record(out / MANIFEST_FILE, manifest)
    return manifest


def _contents(jobs: list[Job]) -> set[tuple[str, str]]:
    return {(job.key, planned.id) for job in jobs for planned in job.cases}


def command_line(overrides: list[str], multirun: bool = False) -> str:
    return shlex.join(["python", "-m", "pipeline", *["-m"] * multirun, *overrides])


def case_fields(planned: PlannedCase) -> dict[str, Any]:
    """Those of CaseRow."""
    case, problem = planned.case, planned.case.problem
    m, n, k = problem.m, problem.n, problem.k
    operands = {"a": problem.a, "b": problem.b, "c": problem.c, "d": problem.d}
    shapes = {"a": (m, k), "b": (k, n), "c": (m, n), "d": (m, n)}
    return {
        "case": planned.id,
        "name": planned.name,
        "m": m,
        "n": n,
        "k": k,
        "batch": problem.batch,
        "groups": problem.groups,
        "layout": problem.layout,
        "out_layout": "nt"[problem.d.column_major],
        "dtype": problem.dtype,
        "formats": {name: operand.format for name, operand in operands.items()}
        | {"scale_a": problem.a.scaling, "scale_b": problem.b.scaling}
        | {"scale_rule": problem.scale_rule, "accumulator": problem.accumulator},
        "epilogue": problem.epilogue,
        "alpha": problem.alpha,
        "beta": problem.beta,
        **{f"ld{name}": operand.ld for name, operand in operands.items()},
        "batch_strides": {
            name: operand.batch_stride
            for name, operand in operands.items()
            if operand.batch_stride != shapes[name][operand.column_major] * operand.ld
        },
        "init": f"file:{case.inputs_digest}" if case.inputs_digest else case.init,
        "seed": case.seed,
        "calls": planned.calls,
        "flops": problem.flops,
        "bytes": problem.moved_bytes,
    }


def describe_case(planned: PlannedCase) -> str:
    problem = planned.case.problem
    batch = f", batch {problem.batch}" if problem.batch > 1 else ""
    return f"{problem.dtype} {problem.m}x{problem.n}x{problem.k}{batch}"
