"""The multiplying in a trace that no case stands for, and its share of the GPU's GEMM time."""

import re
from collections import Counter

from pipeline.workloads.tally import Tally, counted
from pipeline.workloads.traces.timeline import Timeline

_MOST_PLACES = 8  # named in notes
_MOST_KEPT = 200
_NO_LAUNCH = "whose launch is not in the trace"
_RECORD_EAGERLY = (
    "Record the step eagerly, with CUDA graphs off (--enforce-eager in vLLM, "
    "--disable-cuda-graph in SGLang)."
)


class Unexplained:
    def __init__(self) -> None:
        self.explained_us = 0.0
        self._graph_launches = self._graph_kernels = 0
        self._graph_us = 0.0
        self._kernels: Counter[str] = Counter()
        self._us: dict[str, float] = {}
        self._calls: Counter[str] = Counter()

    def add_graph(self, kernels: int, time_us: float) -> None:
        self._graph_launches += kernels > 0
        self._graph_kernels += kernels
        self._graph_us += time_us

    def add_kernels(self, operator: str | None, kernels: int, time_us: float) -> None:
        """`operator` is empty for one that is not kept track of, and None with no launch."""
        place = _NO_LAUNCH if operator is None else "launched by other code"
        if operator and re.match("triton_|Torch-Compiled|## Call|CompiledFunction", operator):
            place = "in code that torch.compile generated"
        elif operator and (f"under {operator}" in self._us or len(self._us) < _MOST_KEPT):
            place = f"under {operator}"
        self._kernels[place] += kernels
        self._us[place] = self._us.get(place, 0.0) + time_us

    def add_call(self, operator: str) -> None:
        if operator in self._calls or len(self._calls) < _MOST_KEPT:
            self._calls[operator] += 1

    def report(self, timeline: Timeline, tally: Tally) -> None:
        if not timeline.kernels:
            if timeline.graph_launches:
                launches = counted(timeline.graph_launches, "graph launch")
                tally.left_out(f"The work in {launches} carries no shapes. {_RECORD_EAGERLY}")
            for operator, calls in self._calls.most_common():
                tally.left_out(f"Left out {counted(calls, 'call')} of {operator}: it is not read.")
            return
        kernels = self._graph_kernels + self._kernels.total()
        missing_us = self._graph_us + sum(self._us.values())
        total_us = (missing_us + self.explained_us) or 1.0
        if not kernels:
            return
        tally.unexplained_share = missing_us / total_us
        tally.left_out(
            f"No case explains {percent(missing_us / total_us)} of the trace's GEMM time on the "
            f"GPU ({counted(kernels, 'kernel')})."
        )
        if self._graph_kernels:
            tally.left_out(
                f"{counted(self._graph_launches, 'graph launch')} "
                f"({counted(self._graph_kernels, 'kernel')}, {percent(self._graph_us / total_us)} "
                f"of the GEMM time) ran GEMMs, and graphs carry no shapes. {_RECORD_EAGERLY}"
            )
        for place in sorted(self._us, key=self._us.__getitem__, reverse=True)[:_MOST_PLACES]:
            tally.left_out(
                f"Left out {counted(self._kernels[place], 'GEMM kernel')} {place}: "
                f"{percent(self._us[place] / total_us)} of the GEMM time."
            )
        if not self.explained_us and self._kernels[_NO_LAUNCH]:
            tally.left_out("Profile the CPU as well as the GPU, with record_shapes=True.")


def percent(share: float) -> str:
    return "under 1%" if share < 0.01 else "over 99%" if 0.99 < share < 1 else f"{share:.0%}"
