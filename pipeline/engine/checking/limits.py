"""The rates that a device is built for, and the rate that no honest kernel can pass."""

import re
from dataclasses import replace

from pipeline.formats import FORMATS
from pipeline.presets import BuiltInPresets
from pipeline.problem import Precision, Problem
from pipeline.records.device import DeviceInfo
from pipeline.settings import Hardware

# Keys of `peak_tflops`, by an operand's width. A device that lacks one emulates it with the next.
NARROW_UNITS = {4: ("fp4", "fp8", "bf16"), 8: ("fp8", "bf16")}
CLOCK_MARGIN, UNKNOWN_CLOCK_MARGIN = 1.02, 1.3

# A CPU core at 6 GHz with four 512-bit multiply-add units, or with a matrix unit for narrow types.
CPU_CORE_TFLOPS = {64: 0.4, 32: 0.8}
CPU_MATRIX_UNIT_TFLOPS = 25


def with_own_peaks(hw: Hardware, device: DeviceInfo | None) -> Hardware:
    """For a device that `hw` does not match, such as a MIG slice. The user's own figures stay."""
    if device is None or re.search(hw.match or "", device.name):
        return hw
    presets = BuiltInPresets()
    files = {name: presets.group_file("hw", name) for name in presets.choices("hw")}
    asked = files.get(hw.name, files["nvidia"])
    fitting = (each for each in files.values() if re.search(each["match"] or "$^", device.name))
    own = next(fitting, files["nvidia"])
    given = dict(hw.peak_tflops.items() - asked["peak_tflops"].items())
    peak_gbps = own["peak_gbps"] if hw.peak_gbps == asked["peak_gbps"] else hw.peak_gbps
    return replace(hw, peak_gbps=peak_gbps, peak_tflops=own["peak_tflops"] | given)


def peak_tflops(hw: Hardware, problem: Problem) -> float | None:
    widest = max(FORMATS[problem.a.format], FORMATS[problem.b.format], key=lambda each: each.bits)
    units = (widest.name,) if widest.is_integer else NARROW_UNITS.get(widest.bits, (widest.name,))
    return next((hw.peak_tflops[unit] for unit in units if unit in hw.peak_tflops), None)


def impossible_tflops(
    hw: Hardware, device: DeviceInfo, problem: Problem, precision: Precision
) -> float | None:
    """The fastest unit that could give this precision, at the device's highest clock."""
    bits = 8 if precision.input_bits else FORMATS[problem.a.format].bits
    peak = peak_tflops(hw, problem)
    if peak is None:
        per_core = CPU_CORE_TFLOPS.get(bits, CPU_MATRIX_UNIT_TFLOPS)
        return device.cores * per_core if device.kind == "cpu" else None
    if precision.input_bits:
        peak = max(hw.peak_tflops.values())
    elif bits >= 32:  # matrix units can emulate the wide formats in several passes
        peak = max(peak, hw.peak_tflops.get("tf32", 0))
    if hw.peak_clock_mhz and device.max_clock_mhz:
        return peak * CLOCK_MARGIN * max(1, device.max_clock_mhz / hw.peak_clock_mhz)
    return peak * UNKNOWN_CLOCK_MARGIN
