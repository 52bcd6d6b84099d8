"""Where our kernels are used, and the file that keeps this for a like machine."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import torch
from pydantic import Field, TypeAdapter, ValidationError

import pipeline
from pipeline.devices.discovery import DeviceRequest, open_device
from pipeline.files import write_text
from pipeline.workloads.stand_ins import WEIGHT_ONLY

DtypeName = Literal["bfloat16", "float16", "float32", "float64"]
Fusion = Literal["swiglu", "qkv", None]
Kernel = Annotated[str, Field(pattern=r"^(native|hopper|numba_cuda|cublaslt)(:\S+)?$")]
EVERY_M = 1, 1 << 32


@dataclass(frozen=True)
class Kind:
    """Layers of one kind pose the same products, and share one choice."""

    n: int
    k: int
    has_bias: bool
    is_transposed: bool  # the weight lies as [K,N], like Conv1D's
    dtype: DtypeName  # of the product, so autocast's where that is on
    device: Literal["cpu", "cuda"]
    is_training: bool  # the call records gradients
    fusion: Fusion = None  # then n counts the rows of all the fused weights
    weights: Literal[WEIGHT_ONLY] | None = None  # type: ignore[valid-type]

    def __str__(self) -> str:
        words = (self.weights or self.dtype, self.fusion, "training" if self.is_training else None)
        return " ".join((f"{self.n}x{self.k}", *filter(None, words)))


@dataclass(frozen=True)
class Choice:
    """A kernel serves this kind of layer from `least_m` to `most_m` rows, both included."""

    kind: Kind
    least_m: int
    most_m: int
    kernel: Kernel  # "BACKEND:VARIANT", or "BACKEND" for its usual choice at each M


@dataclass(frozen=True)
class _File:
    version: Literal[1]
    machines: dict[str, str]  # by kind of device
    choices: list[Choice]


_FORMAT = TypeAdapter(_File)


def write_choices(path: Path, choices: list[Choice]) -> None:
    devices: set[str] = {each.kind.device for each in choices}
    machines = {device: _machine(device) for device in sorted(devices)}
    write_text(path, _FORMAT.dump_json(_File(1, machines, choices), indent=1).decode() + "\n")


def read_choices(path: Path) -> list[Choice]:
    """Raises ValueError for another file, or one from an unlike machine."""
    try:
        stored = _FORMAT.validate_json(path.read_text(encoding="utf-8-sig"))
    except ValidationError as error:
        first = error.errors()[0]
        if first["loc"] == ("version",) and first["type"] == "literal_error":
            raise ValueError(
                f"{path} has version {first['input']}, and this release reads version 1. "
                "Upgrade gemm-pipeline."
            ) from None
        where = ".".join(map(str, first["loc"]))
        raise ValueError(f"{path} is no file of choices: {where} {first['msg']}") from None
    for device, machine in stored.machines.items():
        if machine != (here := _machine(device)):
            raise ValueError(
                f"{path} was measured on {machine}, and this is {here}. "
                "Run accelerate on example inputs here."
            )
    return stored.choices


def _machine(device: str) -> str:
    """What decides a race."""
    if device == "cpu":
        cpu = open_device(DeviceRequest("cpu", 0)).info
        name = f"{cpu.name} ({cpu.cores} cores)"
    else:
        name = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    release = ".".join(torch.__version__.split(".")[:2])
    return f"{name} with torch {release} and gemm-pipeline {pipeline.__version__}"
