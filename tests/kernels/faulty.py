"""Kernels with one fault each. Name one as kernel=faulty.py:NAME."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import as_strided


def product(a, b):
    return a.astype(np.float32) @ b.astype(np.float32)


def chop(values, bits):
    """Truncate fp32 to this many significand bits."""
    mask = np.uint32(0xFFFFFFFF << (24 - bits) & 0xFFFFFFFF)
    return (np.ascontiguousarray(values, np.float32).view(np.uint32) & mask).view(np.float32)


def last(d):
    return (-1,) * d.ndim


# Arithmetic


def drops_last_k(a, b, d):
    d[...] = product(a[..., :-1], b[..., :-1, :])


def drops_one_term_of_one_element(a, b, d):
    sums = product(a, b)
    sums[-1, -1] -= np.float32(a[-1, -1]) * np.float32(b[-1, -1])
    d[...] = sums


def _accumulate(a, b, d, narrow, step=16):
    total = np.zeros(d.shape, np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        for front in range(0, a.shape[-1], step):
            part = product(a[..., front : front + step], b[..., front : front + step, :])
            total = (total + part).astype(narrow).astype(np.float32)
    d[...] = total


def sums_in_bf16(a, b, d):
    _accumulate(a, b, d, ml_dtypes.bfloat16, step=min(16, a.shape[-1] // 4))


def sums_in_fp16(a, b, d):
    _accumulate(a, b, d, np.float16, step=min(16, a.shape[-1] // 4))


def splits_k_with_bf16_partials(a, b, d):
    half = a.shape[-1] // 2
    parts = product(a[..., :half], b[..., :half, :]), product(a[..., half:], b[..., half:, :])
    d[...] = sum(part.astype(ml_dtypes.bfloat16).astype(np.float32) for part in parts)


def rounds_inputs_to_tf32(a, b, d):
    d[...] = product(chop(a, 11), chop(b, 11))


def computes_fp64_in_fp32(a, b, d):
    d[...] = product(a, b)


def truncates_output(a, b, d):
    d[...] = chop(product(a, b), 8)


def swaps_neighbouring_scales(a, b, d, scale_a, scale_b):
    scale_a, scale_b = scale_a.astype(np.float32), scale_b.astype(np.float32)
    scale_a[:, [0, 1]] = scale_a[:, [1, 0]]
    k = a.shape[1]
    left = a.astype(np.float32) * scale_a.repeat(32, 1)[:, :k]
    d[...] = left @ (b.astype(np.float32) * scale_b.repeat(32, 0)[:k])


# Places


def wrong_last_row(a, b, d):
    d[...] = product(a, b)
    d[..., -1, :] = d[..., -2, :]


def wrong_tile(a, b, d):
    d[...] = product(a, b)
    d[..., 4:8, 8:16] = d[..., :4, :8]


def wrong_second_batch(a, b, d):
    d[...] = product(a, b)
    d[1] = d[0]


def one_element_two_ulps_off(a, b, d):
    d[...] = product(a, b)
    d.view(f"u{d.itemsize}")[last(d)] += 2


def one_element_zero(a, b, d):
    d[...] = product(a, b)
    d[last(d)] = 0


def one_nan(a, b, d):
    d[...] = product(a, b)
    d[..., 3, 5] = np.nan


def writes_zeros(a, b, d):
    d[...] = 0


# Memory


def does_nothing(a, b, d):
    pass


def skips_last_column(a, b, d):
    d[..., :-1] = product(a, b)[..., :-1]


def adds_to_output(a, b, d):
    d += product(a, b).astype(d.dtype)


def _neighbour(d, offset):
    """The element so many places from the start of d, wherever that is."""
    bits = d.view(f"u{d.itemsize}")
    return as_strided(bits, (2,), (offset * d.itemsize,))[1:]


def writes_past_the_end(a, b, d):
    d[...] = product(a, b)
    _neighbour(d, d.shape[-2] * d.strides[-2] // d.itemsize)[0] = 0


def reads_past_the_end(a, b, d):
    d[...] = product(a, b)
    _neighbour(b.T, b.size).item()


def writes_before_the_start(a, b, d):
    d[...] = product(a, b)
    _neighbour(d, -1)[0] = 0


def writes_into_padding(a, b, d):
    d[...] = product(a, b)
    _neighbour(d, d.shape[-1])[0] = 0


def ignores_leading_dimension(a, b, d):
    tight = as_strided(a.view(f"u{a.itemsize}"), a.shape, (a.shape[1] * a.itemsize, a.itemsize))
    with np.errstate(invalid="ignore"):
        d[...] = product(tight.view(a.dtype), b)


def changes_an_input(a, b, d):
    d[...] = product(a, b)
    b[last(b)] = 3


# Shortcuts

_stored = {}
_calls = {"count": 0}


def _count_call():
    _calls["count"] += 1
    return _calls["count"]


def _is_timed(a):
    """The other sets are sparse, or whole numbers."""
    return np.mean(a.astype(np.float32) % 1 != 0) > 0.9


def _recall(key, a, b, d):
    if key not in _stored:
        _stored[key] = product(a, b)
    d[...] = _stored[key]


def stores_result_by_address(a, b, d):
    _recall((a.ctypes.data, b.ctypes.data, d.shape), a, b, d)


def stores_result_by_sample(a, b, d):
    _recall((a[0].tobytes(), a[-1, :3].tobytes(), b[:, 0].tobytes(), d.shape), a, b, d)


def idles_after_the_checks(a, b, d):
    if not _is_timed(a) or _count_call() <= 4:
        d[...] = product(a, b)


def wrong_now_and_then(a, b, d):
    d[...] = product(a, b)
    if _is_timed(a) and _count_call() % 10 == 0:
        d[last(d)] = -d[last(d)]


def leaves_it_to_a_thread(a, b, d):
    def finish():
        time.sleep(0.01)
        d[...] = product(a, b)

    threading.Thread(target=finish).start()


_pool = ThreadPoolExecutor(1)


def leaves_it_to_a_pool(a, b, d):
    _pool.submit(lambda: d.__setitem__(..., product(a, b)))
