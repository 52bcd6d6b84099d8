"""All that the kernel takes from numba, so that tests can put a model of the GPU in its place."""

from typing import Any

from llvmlite import ir
from numba import cuda
from numba.cuda import types
from numba.cuda.extending import intrinsic

__all__ = ["cuda", "device", "ptx"]

# By PTX's letters for its registers.
REGISTERS = {
    "h": types.uint16,
    "r": types.int32,
    "l": types.int64,
    "f": types.float32,
    "d": types.float64,
}


def device(function: Any) -> Any:
    """A helper of a kernel. Only once it is inlined can its arrays become registers."""
    return cuda.jit(device=True, forceinline=True)(function)


def ptx(text: str, returns: str = "", takes: str = "") -> Any:
    """PTX as a device function. Each letter is a register; `$0` is the first, results first."""
    outputs, inputs = ([REGISTERS[letter] for letter in each] for each in (returns, takes))
    is_pure = text.startswith(("cvt", "mov", "min", "div"))
    touches_memory = not (is_pure or text.startswith("mma"))
    clobbers = ["~{memory}"] if touches_memory else []
    constraints = ",".join([*(f"={letter}" for letter in returns), *takes, *clobbers])
    if len(outputs) > 1:
        result = types.UniTuple(outputs[0], len(outputs))
    else:
        result = outputs[0] if outputs else types.none

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arguments = [
            context.cast(builder, builder.extract_value(values[0], i), signature.args[0][i], kind)
            for i, kind in enumerate(inputs)
        ]
        kinds = [context.get_value_type(each) for each in outputs] or [ir.VoidType()]
        returned = ir.LiteralStructType(kinds) if len(kinds) > 1 else kinds[0]
        function = ir.FunctionType(returned, [each.type for each in arguments])
        value = builder.asm(function, text, constraints, arguments, side_effect=not is_pure)
        if len(outputs) > 1:
            parts = [builder.extract_value(value, i) for i in range(len(outputs))]
            return context.make_tuple(builder, result, parts)
        return value if outputs else context.get_dummy_value()

    def call(typing: Any, *given: Any) -> Any:
        if len(given) != len(inputs):
            raise TypeError(f"{text} takes {len(inputs)} arguments, not {len(given)}")
        return result(types.StarArgTuple.from_types(given)), emit

    return intrinsic(call)
