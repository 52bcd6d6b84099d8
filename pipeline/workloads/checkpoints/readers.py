"""Finding a checkpoint's quantised layers, and the reader for each."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from pipeline.errors import UsageError
from pipeline.workloads.checkpoints import floats, integers
from pipeline.workloads.checkpoints.files import Tensors
from pipeline.workloads.checkpoints.stored import (
    FLOATS,
    Config,
    StoredLayer,
    StoredWeight,
    values_of,
)

Reader = Callable[[Config, Tensors, str], StoredWeight]

# Of layers with a qweight, by the library's name and its name for the layout.
QWEIGHT_READERS: dict[tuple[str, str], Reader] = {
    ("gptq", "gptq"): partial(integers.read_gptq, True),
    ("gptq", "gptq_v2"): partial(integers.read_gptq, False),
    ("awq", "gemm"): integers.read_awq,
    ("auto-round", "auto_round:auto_gptq"): partial(integers.read_gptq, True),
    ("auto-round", "auto_round"): partial(integers.read_gptq, False),
    ("auto-round", "auto_round:gptqmodel"): partial(integers.read_gptq, False),
    ("auto-round", "auto_round:auto_awq"): integers.read_awq,
}
LAYOUT_KEYS = ("packing_format", "checkpoint_format", "format", "version")
MODELOPT_INT4 = ("W4A16_AWQ", "W4A8_AWQ")  # bytes, as its NVFP4 has, but not read
ROTATED_WHILE_RUNNING = ("input", "output", "q_attn", "k_cache")


def stored_layers(tensors: Tensors, config: Config) -> Iterator[StoredLayer]:
    """A layer's tensors tell its format, unless it has a qweight: then the config must."""
    places = values_of(config.get("transform_config"), "location")
    if any(each in ROTATED_WHILE_RUNNING for each in places):
        raise UsageError("The checkpoint's transform_config rotates activations, which is not run.")
    beside: dict[str, list[str]] = {}
    for name in tensors.names:
        beside.setdefault(name.rpartition(".")[0], []).append(name)
    for name in tensors.names:
        layer, _, last = name.rpartition(".")
        if last.endswith("_blocks"):
            stem = name.removesuffix("_blocks")
            read = partial(floats.read_gpt_oss, tensors, stem)
            yield StoredLayer(stem, [name, f"{stem}_scales"], read, tensors.shape(name, 4)[0])
        elif reader := _reader(tensors, name, last, config):
            own = [each for each in beside[layer] if each != f"{layer}.bias"]
            read = partial(_matrix, partial(reader, config), tensors, layer, own)
            yield StoredLayer(f"{layer}.weight", own, read)


def _matrix(
    reader: Callable[[Tensors, str], StoredWeight],
    tensors: Tensors,
    layer: str,
    own: list[str],
    expert: int,
) -> StoredWeight:
    try:
        weight = reader(tensors, layer)
    except UsageError as error:  # of two tensors that disagree, either may be the faulty one
        shapes = ", ".join(f"{each.rpartition('.')[2]} {tensors.shape(each)}" for each in own)
        raise UsageError(f"{error} The layer holds {shapes}.") from error
    if (name := f"{layer}.pre_quant_scale") not in tensors:  # ModelOpt's AWQ and SmoothQuant
        return weight
    return replace(weight, input_factors=tensors.array(name, FLOATS, (len(weight.arrays["b"]),)))


def _reader(tensors: Tensors, name: str, last: str, config: Config) -> Reader | None:
    kind, method = tensors.kind(name), str(config.get("quant_method", "gptq")).lower()
    if last == "qweight":
        usual = "gemm" if method == "awq" else method
        layout = str(next(filter(None, map(config.get, LAYOUT_KEYS)), usual)).lower()
        if reader := QWEIGHT_READERS.get((method, layout)):
            return reader
        raise UsageError(f"The tensor {name} is in {method}'s layout {layout}, which is not read.")
    if last == "weight_packed":
        return integers.read_packed_integers if kind == "I32" else floats.read_packed_fp4
    if last != "weight" or kind in (*FLOATS.split(), "F64"):
        return None
    readers = {"F8_E4M3": floats.read_fp8, "I8": integers.read_int8}
    if not any(each in MODELOPT_INT4 for each in values_of(config, "quant_algo")):
        readers["U8"] = floats.read_modelopt_nvfp4
    if kind in readers and method != "bitsandbytes":
        return readers[kind]
    raise UsageError(f"The tensor {name} holds {kind} in a layout that is not read.")
