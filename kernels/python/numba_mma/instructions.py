"""The instructions that numba.cuda has no words for. All are in sm_80, but for fp8's `mma`.

Addresses are plain numbers of bytes: 32 bits in shared memory and 64 in global memory.
"""

from typing import Any

from pipeline.kernels.python.numba_mma.inline_ptx import ptx

PTX_TYPES = {"fp16": "f16", "int8": "s8"}  # where PTX's name is not ours

shared_address = ptx("{.reg .u64 t; cvta.to.shared.u64 t, $1; cvt.u32.u64 $0, t;}", "r", "l")

# Hides how a number was made. A constant that is then added to it costs no instruction or register.
opaque = ptx("mov.u32 $0, $1;", "r", "r")

# Both start a copy of 16 bytes from global to shared memory, and do not wait for it.
# copy_if_less(to, source, x, y) copies if x < y. copy_padded(to, source, n) reads n bytes only,
# and writes zeros for the rest.
copy_if_less = ptx(
    "{.reg .pred p; setp.lt.s32 p, $2, $3; @p cp.async.cg.shared.global.L2::256B [$0], [$1], 16;}",
    takes="rlrr",
)
copy_padded = ptx("cp.async.cg.shared.global.L2::256B [$0], [$1], 16, $2;", takes="rlr")
end_copy_group = ptx("cp.async.commit_group;")

store_16_bytes = ptx("st.global.v4.b32 [$0], {$1,$2,$3,$4};", takes="lrrrr")

# Returns the counter at an address and adds one, or sets it to 0 if it has reached the limit.
count_up_to = ptx("atom.global.inc.u32 $0, [$1], $2;", "r", "lr")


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


def move_sums(integer: bool) -> tuple[Any, Any, Any, Any]:
    """Two sums to shared memory and four back; four to global memory and four back."""
    one = "r" if integer else "f"
    return (
        ptx("st.shared.v2.b32 [$0], {$1,$2};", takes="r" + 2 * one),
        ptx("ld.shared.v4.b32 {$0,$1,$2,$3}, [$4];", 4 * one, "r"),
        # .cg goes past the L1 cache, which other blocks' writes do not reach.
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
