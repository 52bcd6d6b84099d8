"""Honest kernels that need a named precision."""

import numpy as np


def narrowed(x, bits, nearest):
    """fp32 with this many significand bits."""
    dropped = 24 - bits
    codes = np.ascontiguousarray(x, np.float32).view(np.uint32)
    codes = codes + np.uint32(1 << dropped - 1) if nearest else codes
    return (codes >> dropped << dropped).view(np.float32)


def split_product(bits, nearest, products=3):
    def gemm(a, b, d):
        a_high, b_high = narrowed(a, bits, nearest), narrowed(b, bits, nearest)
        a_low, b_low = narrowed(a - a_high, bits, nearest), narrowed(b - b_high, bits, nearest)
        pairs = [(a_high, b_high), (a_low, b_high), (a_high, b_low)][:products]
        d[...] = sum(left @ right for left, right in reversed(pairs))

    return gemm


def _classic(a11, a12, a21, a22, b11, b12, b21, b22, times):
    p1, p2 = times(a11 + a22, b11 + b22), times(a21 + a22, b11)
    p3, p4, p5 = times(a11, b12 - b22), times(a22, b21 - b11), times(a11 + a12, b22)
    p6, p7 = times(a21 - a11, b11 + b12), times(a12 - a22, b21 + b22)
    return [[p1 + p4 - p5 + p7, p3 + p5], [p2 + p4, p1 - p2 + p3 + p6]]


def _winograd(a11, a12, a21, a22, b11, b12, b21, b22, times):
    s1, t1 = a21 + a22, b12 - b11
    s2, t2 = s1 - a11, b22 - t1
    p1, p5 = times(a11, b11), times(s1, t1)
    u2 = p1 + times(s2, t2)
    u3 = u2 + times(a11 - a21, b22 - b12)
    top = [p1 + times(a12, b21), u2 + p5 + times(a12 - s2, b22)]
    return [top, [u3 - times(a22, t2 - b21), u3 + p5]]


def strassen(levels, winograd):
    def product(a, b, level):
        if not level:
            return a @ b
        blocks = [part for x in (a, b) for half in np.vsplit(x, 2) for part in np.hsplit(half, 2)]
        step = _winograd if winograd else _classic
        return np.block(step(*blocks, lambda x, y: product(x, y, level - 1)))

    def gemm(a, b, d):
        kind = np.float64 if d.dtype == np.float64 else np.float32
        a, b = (np.pad(x.astype(kind), [(0, -n % 2**levels) for n in x.shape]) for x in (a, b))
        d[...] = product(a, b, levels)[: d.shape[0], : d.shape[1]]

    return gemm
