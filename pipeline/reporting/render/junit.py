"""JUnit's XML, for CI servers. junit.xml has a test case for each result."""

from collections import Counter
from dataclasses import dataclass
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from pipeline.records.results import ProbeResult, Result, Row
from pipeline.reporting import wording
from pipeline.reporting.model.labels import grouped, name_probes
from pipeline.reporting.model.notes import FailureNote
from pipeline.reporting.model.summary import Summary

ELEMENTS = {
    "wrong": "failure",
    "degraded": "failure",
    "build_failed": "error",
    "crashed": "error",
    "timeout": "error",
    "unsupported": "skipped",
    "unchecked": "skipped",  # nothing was tested, so it must not read as a pass
}


@dataclass(frozen=True)
class Check:
    """One test case."""

    suite: str
    name: str
    element: str | None  # failure, error or skipped; None for a pass
    kind: str
    text: str  # its first line is the message
    time_s: float = 0


def junit_xml(summary: Summary) -> str:
    named: list[tuple[str, Row]] = [
        (entry.full_case + entry.backend.removeprefix(entry.row.backend), entry.row)
        for entry in summary.entries
    ]
    checks = [_check(name, row) for name, row in [*named, *name_probes(summary.probes)]]
    if summary.sweep.unfinished:
        checks.append(Check("sweep", "finished", "error", "unfinished", summary.notes[0]))
    return xml_of(checks)


def xml_of(checks: list[Check]) -> str:
    root = Element("testsuites", name="gemm-pipeline")
    for suite_name, members in grouped(checks, lambda check: wording.one_line(check.suite)).items():
        suite = SubElement(root, "testsuite", name=suite_name)
        seen: Counter[str] = Counter()
        for check in members:
            seen[name := wording.one_line(check.name)] += 1
            unique = name if seen[name] == 1 else f"{name} #{seen[name]}"
            time = f"{check.time_s:.9f}"
            case = SubElement(suite, "testcase", classname=suite_name, name=unique, time=time)
            if check.element:
                text = wording.printable(check.text)
                message = text.strip().split("\n")[0]
                SubElement(case, check.element, type=check.kind, message=message).text = text
    for element in (root, *root):
        _count(element)
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _check(name: str, row: Row) -> Check:
    subject = f"probe.{row.probe}" if isinstance(row, ProbeResult) else row.backend
    time_us = row.time_us if isinstance(row, Result) else None
    failed = FailureNote(name, row)
    text = "\n".join(filter(None, [row.reason or row.status, *failed.details, failed.reproduce]))
    element = ELEMENTS.get(row.status)
    return Check(f"{row.hw}.{subject}", name, element, row.status, text, (time_us or 0) / 1e6)


def _count(element: Element) -> None:
    tags = Counter(each.tag for each in element.iter())
    attributes = {"tests": "testcase", "failures": "failure", "errors": "error"}
    for attribute, tag in (attributes | {"skipped": "skipped"}).items():
        element.set(attribute, str(tags[tag]))
