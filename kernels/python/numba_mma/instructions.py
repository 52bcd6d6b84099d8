"""The instructions that numba.cuda has no words for. All are in sm_80, but for fp8's `mma`.

Addresses are plain numbers of bytes: 32 bits in shared memory and 64 in global memory.
"""

from typing import Any

from pipeline.kernels.python.numba_mma.inline_ptx import device, ptx

PTX_TYPES = {"fp16": "f16", "int8": "s8"}  # where PTX's name is not ours

shared_address = ptx("{.reg .u64 t; cvta.to.shared.u64 t, $1; cvt.u32.u64 $0, t;}", "r", "l")

# Cuts a number to 32 bits, and hides how it was made. numba would otherwise work in 64 bits, and
# a constant that is added to the result costs no instruction or register.
narrow = ptx("mov.u32 $0, $1;", "r", "r")

# In 32 bits and without signs, these take a fraction of the time of Python's min and //.
least = ptx("min.u32 $0, $1, $2;", "r", "rr")
quotient = ptx("div.u32 $0, $1, $2;", "r", "rr")

# Both start a copy of 16 bytes from global to shared memory, and do not wait for it.
# copy_padded(to, source, n) reads n bytes only, and writes zeros for the rest.
copy_if = ptx(
    "{.reg .pred p; setp.ne.s32 p, $2, 0; @p cp.async.cg.shared.global.L2::256B [$0], [$1], 16;}",
    takes="rlr",
)
copy_padded = ptx("cp.async.cg.shared.global.L2::256B [$0], [$1], 16, $2;", takes="rlr")
end_copy_group = ptx("cp.async.commit_group;")

store_16_bytes = ptx("st.global.v4.b32 [$0], {$1,$2,$3,$4};", takes="lrrrr")

# Returns the counter at an address and adds one, or sets it to 0 if it has reached the limit.
# Whoever sees the new count also sees what this block wrote before its last barrier.
count_up_to = ptx("atom.acq_rel.gpu.global.inc.u32 $0, [$1], $2;", "r", "lr")


@device
def divide(value: int, divisor: int) -> Any:
    whole = quotient(value, divisor)
    return whole, value - whole * divisor


def wait_for_copies(groups_left: int) -> Any:
    """Waits for all of this thread's groups of copies but the newest few."""
    return ptx(f"cp.async.wait_group {groups_left};")


def load_matrices(transposed: bool) -> Any:
    """A warp reads four matrices of 8 rows of 16 bytes. Each lane gives the address of one row,
    and gets 4 bytes of each matrix."""
    shape = "m8n8.x4.trans" if transposed else "m8n8.x4"
    return ptx(f"ldmatrix.sync.aligned.{shape}.shared.b16 {{$0,$1,$2,$3}}, [$4];", "rrrr", "r")


def mma(a_format: str, b_format: str, depth: int) -> Any:
    """A warp adds a 16×depth by depth×8 product to its sums. Each lane gives four registers of
    A, two of B and four sums, and gets the new sums."""
    a, b = (PTX_TYPES.get(each, each) for each in (a_format, b_format))
    total, sums = ("s32", "rrrr") if a == "s8" else ("f32", "ffff")
    return ptx(
        f"mma.sync.aligned.m16n8k{depth}.row.col.{total}.{a}.{b}.{total} "
        "{$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13};",
        sums,
        "rrrrrr" + sums,
    )


def sums_in_shared(integer: bool) -> tuple[Any, Any]:
    """A store of two sums, and a load of four."""
    one = "r" if integer else "f"
    return (
        ptx("st.shared.v2.b32 [$0], {$1,$2};", takes="r" + 2 * one),
        ptx("ld.shared.v4.b32 {$0,$1,$2,$3}, [$4];", 4 * one, "r"),
    )


def sums_in_workspace(integer: bool) -> tuple[Any, Any]:
    """A store and a load of four. .cg skips the L1 cache, which others' writes do not reach."""
    one = "r" if integer else "f"
    return (
        ptx("st.global.cg.v4.b32 [$0], {$1,$2,$3,$4};", takes="l" + 4 * one),
        ptx("ld.global.cg.v4.b32 {$0,$1,$2,$3}, [$4];", 4 * one, "l"),
    )


def load_code(bits: int) -> Any:
    return ptx(f"ld.global.u{bits} $0, [$1];", "r", "l")


def load_value(format: str) -> Any:
    if format in ("fp32", "int32"):
        return ptx("ld.global.b32 $0, [$1];", "f" if format == "fp32" else "r", "l")
    widen = "cvt.f32.f16 $0, t;" if format == "fp16" else "mov.b32 $0, {0, t};"
    return ptx(f"{{.reg .b16 t; ld.global.b16 t, [$1]; {widen}}}", "f", "l")


def store_code(bits: int) -> Any:
    return ptx(f"st.global.u{bits} [$0], $1;", takes="lr")


def round_to_word(format: str) -> Any:
    """32 bits of output: from one value, or from the high and the low one of a 16-bit format."""
    if format == "int32":
        return ptx("cvt.rni.s32.f64 $0, $1;", "r", "d")  # it saturates
    if format == "fp32":
        return ptx("mov.b32 $0, $1;", "r", "f")
    return ptx(f"cvt.rn.{PTX_TYPES.get(format, format)}x2.f32 $0, $1, $2;", "r", "ff")
