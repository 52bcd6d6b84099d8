"""junit.xml: a test case for each result, for CI servers."""

from collections import Counter
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from pipeline.records.results import ProbeResult, Result, Row
from pipeline.reporting import wording
from pipeline.reporting.model.labels import grouped, name_probes
from pipeline.reporting.model.notes import FailureNote
from pipeline.reporting.model.summary import Summary

ELEMENTS = {
    "wrong": "failure",
    "build_failed": "error",
    "crashed": "error",
    "timeout": "error",
    "unsupported": "skipped",
    "unchecked": "skipped",  # nothing was tested, so it must not read as a pass
}


def junit_xml(summary: Summary) -> str:
    named: list[tuple[str, Row]] = [
        (entry.full_case + entry.backend.removeprefix(entry.row.backend), entry.row)
        for entry in summary.entries
    ]
    named += name_probes(summary.probes)

    root = Element("testsuites", name="gemm-pipeline")
    for suite_name, members in grouped(named, lambda pair: _suite_name(pair[1])).items():
        suite = SubElement(root, "testsuite", name=suite_name)
        seen: Counter[str] = Counter()
        for name, row in members:
            seen[name] += 1
            unique = name if seen[name] == 1 else f"{name} #{seen[name]}"
            suite.append(_test_case(suite_name, wording.one_line(unique), row))
    if summary.sweep.unfinished:
        suite = SubElement(root, "testsuite", name="sweep")
        case = SubElement(suite, "testcase", classname="sweep", name="finished")
        SubElement(case, "error", type="unfinished", message=summary.notes[0])
    for element in (root, *root):
        _count(element)
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _suite_name(row: Row) -> str:
    subject = f"probe.{row.probe}" if isinstance(row, ProbeResult) else row.backend
    return wording.one_line(f"{row.hw}.{subject}")


def _test_case(suite_name: str, name: str, row: Row) -> Element:
    time_us = row.time_us if isinstance(row, Result) else None
    case = Element("testcase", classname=suite_name, name=name, time=f"{(time_us or 0) / 1e6:.9f}")
    if tag := ELEMENTS.get(row.status):
        failed = FailureNote(name, row)
        reason = wording.printable(row.reason or row.status)
        outcome = SubElement(case, tag, type=row.status, message=reason.strip().split("\n")[0])
        lines = [reason, *failed.details, failed.reproduce]
        outcome.text = wording.printable("\n".join(filter(None, lines)))
    return case


def _count(element: Element) -> None:
    tags = Counter(each.tag for each in element.iter())
    attributes = {"tests": "testcase", "failures": "failure", "errors": "error"}
    for attribute, tag in (attributes | {"skipped": "skipped"}).items():
        element.set(attribute, str(tags[tag]))
