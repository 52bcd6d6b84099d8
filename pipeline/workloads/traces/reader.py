"""Walks a trace's timeline: which GEMMs ran, in which layer, for how long, and what else did."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from pipeline.workloads.source import Source
from pipeline.workloads.tally import Tally, counted
from pipeline.workloads.traces import operators
from pipeline.workloads.traces.events import EVENTS
from pipeline.workloads.traces.kernels import multiplies
from pipeline.workloads.traces.timeline import Kind, Span, Timeline, read_timeline
from pipeline.workloads.traces.unexplained import Unexplained

_ROUNDING_US = 0.002  # of a timestamp plus a duration
_HAS_GPU = re.compile(r'"deviceProperties"\s*:\s*\[\s*\{')


def recognises(head: str) -> bool:
    return head.lstrip()[:1] in ("{", "[") and bool(EVENTS.search(head))


def read(source: Source, tally: Tally) -> None:
    tally.averages_times = True
    with read_timeline(source) as timeline:
        walk = _Walk(timeline, source, tally)
        for span in timeline.spans():
            walk.visit(span)
        walk.finish()


@dataclass
class _Running:
    span: Span
    layer: tuple[str, str] = ("", "")  # with and without the modules' numbers
    inner: list["_Running"] = field(default_factory=list)  # GEMMs directly inside a GEMM
    holds_gemm: bool = False
    launches: int = 0  # here and in the GEMMs inside, as are their times
    kernels_us: float = 0.0

    @property
    def call(self) -> operators.Call:
        return operators.Call(self.span.name, self.span.arguments)

    def holds(self, span: Span) -> bool:
        if span.kind >= Kind.LAUNCH:
            return span.start <= self.span.end
        is_repeat = span[:6] == self.span[:6]
        ends_inside = span.end <= self.span.end + _ROUNDING_US
        return span.start < self.span.end and ends_inside and not is_repeat


@dataclass
class _Thread:
    operators: list[_Running] = field(default_factory=list)
    # Python's ranges are clocked apart from operators, so they need not nest with them.
    scopes: list[Span] = field(default_factory=list)

    def innermost(self, kind: Kind) -> _Running | None:
        return next((each for each in reversed(self.operators) if each.span.kind == kind), None)


class _Walk:
    def __init__(self, timeline: Timeline, source: Source, tally: Tally) -> None:
        self._timeline, self._source, self._tally = timeline, source, tally
        self._add = tally.adder(operators.parse)
        self._threads: defaultdict[str, _Thread] = defaultdict(_Thread)
        self._unexplained = Unexplained()
        self._counts: Counter[str] = Counter()
        # With a GPU, an operator's own duration is only the time that it took to launch.
        self._on_cpu = not (timeline.has_device or _HAS_GPU.search(source.head))

    def visit(self, span: Span) -> None:
        thread = self._threads[span.thread]
        while thread.operators and not thread.operators[-1].holds(span):
            if span.kind == Kind.SCOPE and span.start < thread.operators[-1].span.end:
                break
            self._close(thread)
        while thread.scopes and (thread.scopes[-1].end <= span.start or thread.scopes[-1] == span):
            thread.scopes.pop()
        if span.kind == Kind.SCOPE:
            thread.scopes.append(span)
        elif thread.innermost(Kind.COMPILING):
            self._counts["compiling"] += span.kind == Kind.GEMM
        elif span.kind >= Kind.LAUNCH:
            self._launch(span, thread)
        else:
            self._open(span, thread)

    def finish(self) -> None:
        for thread in self._threads.values():
            while thread.operators:
                self._close(thread)
        self._unexplained.report(self._timeline, self._tally)
        if calls := self._timeline.fused_attention:
            self._tally.note(
                f"Left out {counted(calls, 'call')} of fused attention, which is no single GEMM."
            )
        if calls := self._counts["compiling"]:
            self._tally.note(
                f"Left out {counted(calls, 'call')} that torch.compile made while compiling."
            )
        if calls := self._counts["no kernel"]:
            self._tally.note(
                f"The plan includes {counted(calls, 'call')} with no GPU kernel in this trace, "
                "such as those on the CPU or in the capture of a graph."
            )

    def _open(self, span: Span, thread: _Thread) -> None:
        running = _Running(span)
        if span.kind == Kind.GEMM or (span.kind == Kind.OPERATOR and span.sequence is not None):
            running.layer = self._layer(thread)
            if span.sequence is not None and running.layer[0]:
                self._timeline.remember_layer(span.sequence, running.layer)
        if span.kind == Kind.GEMM:
            for outer in thread.operators:
                outer.holds_gemm = True
        thread.operators.append(running)

    def _layer(self, thread: _Thread) -> tuple[str, str]:
        """The two innermost scopes, or for the backward pass those of its forward operator."""
        node = thread.innermost(Kind.BACKWARD)
        recomputes = node and thread.scopes and thread.scopes[-1].start > node.span.start
        if node and not recomputes and (names := self._timeline.forward_layer(node.span.sequence)):
            return f"{names[0]} (backward)", f"{names[1]} (backward)"
        scopes = [scope.name for scope in thread.scopes[-2:]]
        return "/".join(scopes), "/".join(re.sub(r"[_.]\d+\b", "", name) for name in scopes)

    def _launch(self, launch: Span, thread: _Thread) -> None:
        if launch.kind == Kind.GRAPH_LAUNCH:
            self._unexplained.add_graph(launch.gemm_kernels, launch.gemm_kernels_us)
        elif gemm := thread.innermost(Kind.GEMM):
            gemm.launches += 1
            gemm.kernels_us += launch.kernels_us
        elif launch.gemm_kernels:
            operator = thread.innermost(Kind.OPERATOR)
            name = operator.span.name if operator else "" if launch.thread else None
            self._unexplained.add_kernels(name, launch.gemm_kernels, launch.gemm_kernels_us)

    def _close(self, thread: _Thread) -> None:
        closed = thread.operators.pop()
        if closed.span.kind != Kind.GEMM:
            if multiplies(closed.span.name) and not closed.holds_gemm:
                self._unexplained.add_call(closed.span.name)
        elif outer := thread.innermost(Kind.GEMM):
            outer.inner.append(closed)
            outer.launches += closed.launches
            outer.kernels_us += closed.kernels_us
        else:
            self._count(closed)

    def _count(self, gemm: _Running) -> None:
        """Autocast and tensor subclasses turn one operator into another, and the inner one ran."""
        inner, call = gemm.inner, gemm.call
        if _starts_with_a_dry_run(gemm):
            inner = inner[1:]
        if inner:
            whole = operators.emulated(call, [each.call for each in inner])
            if whole is None:
                for each in inner:
                    self._count(each)
                return
            call = whole
        self._source.line = gemm.span.line
        time_us = gemm.span.end - gemm.span.start if self._on_cpu else gemm.kernels_us
        if self._add(call, 1, gemm.layer[0], time_us, gemm.layer[1]):
            self._unexplained.explained_us += gemm.kernels_us
            self._counts["no kernel"] += bool(self._timeline.kernels) and not gemm.launches
        elif gemm.launches:
            self._unexplained.add_kernels(call.operator, gemm.launches, gemm.kernels_us)


def _starts_with_a_dry_run(gemm: _Running) -> bool:
    """DTensor first finds the result's shape by running the unsharded product without data."""
    if len(gemm.inner) < 2 or gemm.inner[0].launches:
        return False
    first, last = gemm.inner[0], gemm.inner[-1]
    is_unsharded = first.call.shapes() == gemm.call.shapes()
    return is_unsharded and (bool(first.inner) or first.call.shapes() != last.call.shapes())
