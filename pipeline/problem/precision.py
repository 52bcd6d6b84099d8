"""The least precision that a kernel promises. Mirrors gemm_precision in kernels/abi.h."""

from dataclasses import dataclass, fields, replace

from pipeline.formats import FORMATS
from pipeline.problem.gemm import Problem

# What a kernel may declare by name, in place of numbers. The mildest come first.
PRESETS = {
    "flush_subnormals": {"flush_inputs": 1, "flush_outputs": 1},
    "saturate": {"saturate": 1},
    "overflow": {"overflow": 1},
    "fast_tanh": {"tanh_bits": 10},
    "3xtf32": {"input_bits": 21, "split_bits": 11},
    "3xbf16": {"input_bits": 15, "split_bits": 8},
    "tf32": {"input_bits": 11},
    "bf16": {"input_bits": 8},
    "fp8_promoted": {"accumulator_bits": 14, "alignment_bits": 13, "block": 16, "chain": 128},
    "fp8_fast": {"accumulator_bits": 14, "alignment_bits": 13, "block": 16},
    "strassen": {"strassen_levels": 3},
}
MOST_STRASSEN_LEVELS = 6


def likely_declarations(problem: Problem) -> list[str]:
    """Those to try on a kernel that fails. Unfused, it keeps its sums in a 16-bit D's format."""
    output = FORMATS[problem.d.format]
    may_round_early = problem.epilogue != "none" and output.bits == 16
    return [*([f"epilogue_bits={output.precision}"] if may_round_early else []), *PRESETS]


@dataclass(frozen=True)
class Precision:
    accumulator_bits: int = 24
    alignment_bits: int = 23
    block: int = 4  # products a truncating step; 0 for IEEE rounding to nearest
    chain: int = 0  # terms summed before promotion to fp32; 0 for all of K
    input_bits: int = 0  # operands are rounded to this significand; 0 for not at all
    partial_bits: int = 0  # split-K partial sums are rounded to this; 0 for not at all
    partials: int = 0
    tanh_bits: int = 20
    epilogue_bits: int = 0  # the sum is rounded to this before the epilogue; 0 for not at all
    flush_inputs: int = 0  # 1 if subnormal inputs may be read as zero
    flush_outputs: int = 0  # 1 if subnormal sums and outputs may become zero
    saturate: int = 0  # 1 if an output beyond its range may become the largest finite value
    split_bits: int = 0  # operands are split into two parts this wide, and low × low is dropped
    strassen_levels: int = 0  # of Strassen's recursion, which mixes the errors of rows and columns
    overflow: int = 0  # 1 if an 8-bit output beyond its range may become infinity or NaN
    mask_bits: int = 0  # ReLU's mask is arbitrary for a sum under 2 to the minus this; 0 for never

    @classmethod
    def default(cls, accumulator: str) -> "Precision":
        """What a kernel that declares nothing is held to."""
        if accumulator == "fp64":
            return cls(accumulator_bits=53, alignment_bits=52, tanh_bits=48)
        if accumulator == "fp32_fast":
            return cls(**PRESETS["fp8_fast"])
        return cls()

    def lowered(self, declaration: str) -> "Precision":
        """By words such as "tf32 tanh_bits=10". Raises ValueError."""
        changes: dict[str, int] = {}
        names = [field.name for field in fields(self)]
        for word in declaration.replace(",", " ").split():
            name, _, number = word.partition("=")
            if word in PRESETS:
                changes |= PRESETS[word]
            elif name in names and number.isdecimal():
                changes[name] = int(number)
            else:
                raise ValueError(
                    f"the precision {word!r} is unknown: use {', '.join(PRESETS)}, "
                    f"or FIELD=NUMBER with one of {', '.join(names)}"
                )
        return replace(self, **changes)

    def shortfall(self, accumulator: str) -> str:
        """In words, where this is below the accumulator's full precision; empty if nowhere."""
        full = Precision.default(accumulator.removesuffix("_fast"))
        parts = []
        if self.input_bits:
            parts.append(f"{self.input_bits}-bit inputs")
        if self.accumulator_bits < full.accumulator_bits:
            promoted = f" promoted every {self.chain}" if self.chain else ""
            parts.append(f"{self.accumulator_bits}-bit sums{promoted}")
        elif self.alignment_bits < full.alignment_bits:
            parts.append(f"{self.alignment_bits} alignment bits")
        if self.partial_bits:
            parts.append(f"{self.partials} partial sums of {self.partial_bits} bits")
        if self.tanh_bits < full.tanh_bits:
            parts.append(f"{self.tanh_bits}-bit tanh")
        if self.epilogue_bits:
            parts.append(f"rounded to {self.epilogue_bits} bits before the epilogue")
        flushed = [name for name in ("inputs", "outputs") if getattr(self, f"flush_{name}")]
        if flushed:
            parts.append(f"subnormal {' and '.join(flushed)} flushed")
        if self.saturate:
            parts.append("saturating output")
        if self.overflow:
            parts.append("output that does not saturate")
        if self.mask_bits:
            parts.append(f"ReLU's mask ignores sums under 2^-{self.mask_bits}")
        if self.strassen_levels:
            parts.append(f"{self.strassen_levels}-level Strassen")
        return ", ".join(parts)

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            least = 2 if field.name in ("accumulator_bits", "alignment_bits") else 0
            if not isinstance(value, int) or value < least:
                raise ValueError(f"{field.name} must be a whole number of {least} or more")
        if self.strassen_levels > MOST_STRASSEN_LEVELS:
            raise ValueError(f"strassen_levels must be {MOST_STRASSEN_LEVELS} at most")
