"""From each point of a sweep to the jobs that a manifest holds."""

from dataclasses import replace

from pipeline.cli.composer import Composer, is_measuring, key_of
from pipeline.engine.process.supervisor import Workers
from pipeline.identity import identity, short_hash
from pipeline.planning.cases import CasePlanner
from pipeline.planning.jobs import is_stated_by_case, jobs_for
from pipeline.planning.lineup import NamedKernels
from pipeline.planning.shapes import require_few
from pipeline.records.folder import settings_key
from pipeline.settings import Job


def plan_jobs(
    composer: Composer, points: list[list[str]], workers: Workers
) -> tuple[list[Job], list[str]]:
    """The jobs, and notes for the user. Only hw=auto and device=all open a device."""
    planner = CasePlanner(composer)
    jobs: list[Job] = []
    planner.expect((composer.options(each), set(map(key_of, each))) for each in points)
    for overrides in points:
        options = composer.options(overrides)
        given, repeated = set(map(key_of, overrides)), list(filter(_is_repeated, overrides))
        planned = jobs_for(planner, options, given, workers, NamedKernels())
        jobs += [replace(job, overrides=repeated) for job in planned]
        require_few(sum(len(job.cases) for job in jobs))
    return _without_repeats(_rivals_together(jobs)), list(planner.notes)


def _is_repeated(override: str) -> bool:
    return is_measuring(override) and not is_stated_by_case(key_of(override))


def _rivals_together(jobs: list[Job]) -> list[Job]:
    """`-m backend=a,b` becomes one job, in which both meet the baseline on the same buffers."""
    joined: dict[str, list[Job]] = {}
    for job in jobs:
        rest = identity(replace(job.settings, backends=job.settings.backends[:1]))
        alike = joined.setdefault(short_hash([rest, [each.id for each in job.cases]]), [])
        for index, earlier in enumerate(alike):
            specs = {spec.name: spec for spec in earlier.settings.backends}
            if all(specs.setdefault(spec.name, spec) == spec for spec in job.settings.backends):
                settings = replace(earlier.settings, backends=list(specs.values()))
                alike[index] = replace(earlier, settings=settings)
                break
        else:
            alike.append(job)
    return [job for alike in joined.values() for job in alike]


def _without_repeats(jobs: list[Job]) -> list[Job]:
    """Suites overlap, and a case is measured once under the same settings."""
    seen: set[tuple[str, str]] = set()
    distinct = []
    for job in jobs:
        key = settings_key(job.settings)
        cases = [planned for planned in job.cases if (key, planned.id) not in seen]
        seen |= {(key, planned.id) for planned in cases}
        if cases or job.settings.probe:
            distinct.append(replace(job, key=key, cases=cases))
    return distinct
