"""Runs the numba.cuda tensor-core kernel's own Python on a CPU, one greenlet a thread.

The instructions follow the PTX manual's tables of which lane holds which element. A copy lands only
when it is waited for, and spoils its target until then. Warps run as far ahead of each other as the
barriers let them. Any access outside the given arrays fails.
"""

import importlib
import re
import sys
from operator import floordiv
from types import SimpleNamespace
from unittest.mock import patch

import ml_dtypes
import numpy as np
from greenlet import getcurrent, greenlet

PACKAGE = "pipeline.kernels.python.numba_mma"
TYPES = {
    "bf16": ml_dtypes.bfloat16,
    "f16": np.float16,
    "tf32": np.float32,
    "s8": np.int8,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}
REGISTERS = {"r": np.int32, "f": np.float32}
SPOILED = 0xFF


class Model:
    def __init__(self):
        self.arrays = []
        self.cuda = SimpleNamespace(
            local=SimpleNamespace(array=lambda shape, kind: np.full(shape, -1, kind)),
            shared=SimpleNamespace(array=lambda *_: np.empty(0)),
            syncthreads=lambda: self._meet("block", any, False),
            syncthreads_or=lambda flag: self._meet("block", any, flag),
        )
        stand_in = SimpleNamespace(cuda=self.cuda, device=lambda function: function, ptx=self.ptx)
        with patch.dict(sys.modules, {f"{PACKAGE}.inline_ptx": stand_in}):
            self._make_kernel = importlib.import_module(f"{PACKAGE}.kernel").make_kernel
            self._make_packer = importlib.import_module(f"{PACKAGE}.packing").make_packer
        del sys.modules[PACKAGE].instructions  # or the next model would get this one's

    def address(self, array):
        self.arrays.append(array.reshape(-1).view(np.uint8))
        return len(self.arrays) << 32

    def run(self, launch):
        make = self._make_kernel if hasattr(launch.design, "tile") else self._make_packer
        kernel = make(launch.design)
        self.cuda.gridDim = SimpleNamespace(x=launch.grid[0], y=launch.grid[1])
        for x, y in np.random.default_rng(0).permutation(list(np.ndindex(launch.grid))).tolist():
            self.cuda.blockIdx = SimpleNamespace(x=x, y=y)
            self._shared = np.full(launch.shared_bytes, SPOILED, np.uint8)
            with np.errstate(all="ignore"):
                self._run_block(lambda *_: kernel(*launch.arguments), launch.threads)

    def _run_block(self, body, count):
        threads = [greenlet(body) for _ in range(count)]
        for index, thread in enumerate(threads):
            thread.index, thread.copies, thread.reply = SimpleNamespace(x=index), [[]], None
        while arrived := [
            each for at in range(0, count, 32) for each in self._run_warp(threads[at : at + 32])
        ]:
            assert len(arrived) == count, "some threads never reach the barrier"
            for thread in threads:
                thread.reply = any(value for _, _, value in arrived)

    def _run_warp(self, lanes):
        """Up to the next barrier."""
        while True:
            asked = []
            for lane in lanes:
                self.cuda.threadIdx = lane.index
                asked.append(lane.switch(lane.reply))
            if all(lane.dead for lane in lanes):
                return []
            ((scope, operation),) = {each[:2] for each in asked}
            if scope == "block":
                return asked
            for lane, reply in zip(lanes, operation([each[2] for each in asked]), strict=True):
                lane.reply = reply

    def _meet(self, scope, operation, value):
        return getcurrent().parent.switch((scope, operation, value))

    def _bytes(self, address, size, is_shared=False, alignment=None):
        assert address % (alignment or size) == 0, "misaligned"
        memory = self._shared if is_shared else self.arrays[(address >> 32) - 1]
        start = address if is_shared else address & 0xFFFFFFFF
        assert 0 <= start <= len(memory) - size, "out of bounds"
        return memory[start : start + size]

    def _copy(self, to, source, size):
        data = np.zeros(16, np.uint8)
        if size:
            data[:size] = self._bytes(source, size, alignment=16)
        (target := self._bytes(to, 16, is_shared=True))[:] = SPOILED
        getcurrent().copies[-1].append((target, data))

    def _wait(self, groups_left):
        while len(getcurrent().copies) - 1 > groups_left:
            for target, data in getcurrent().copies.pop(0):
                target[:] = data

    def _count(self, address, limit):
        counter = self._bytes(address, 4).view(np.uint32)
        old = int(counter[0])
        counter[0] = 0 if old >= limit else old + 1
        return old

    def _load_matrices(self, addresses, transposed):
        rows = np.array([self._bytes(at, 16, is_shared=True) for (at,) in addresses])
        matrices = rows.view(np.uint16).reshape(4, 8, 8)
        matrices = matrices.transpose(0, 2, 1) if transposed else matrices
        return matrices.copy().view(np.int32).reshape(4, 32).T.tolist()

    def ptx(self, text, returns="", takes=""):
        def collective(operation):
            return lambda *given: self._meet("warp", operation, given)

        if "cvta" in text:
            return lambda _: 0
        if text.startswith("mov.u32"):
            return lambda value: value
        if text.startswith(("min.u32", "div.u32")):
            return lambda x, y: (min if "min" in text else floordiv)(int(x) % 2**32, int(y) % 2**32)
        if "@p cp.async" in text:
            return lambda to, source, wanted: self._copy(to, source, 16) if wanted else None
        if "commit_group" in text:
            return lambda: getcurrent().copies.append([])
        if "wait_group" in text:
            return lambda: self._wait(int(text.split()[1][:-1]))
        if text.startswith(("cp.async", "atom")):
            return self._copy if text.startswith("cp") else self._count
        if text.startswith("ldmatrix"):
            return collective(lambda lanes: self._load_matrices(lanes, ".trans" in text))
        if found := re.match(r"mma.*m16n8k(\d+)\.row\.col\.\w+\.(\w+)\.(\w+)\.", text):
            return collective(lambda lanes: _mma(lanes, int(found[1]), found[2], found[3]))
        if text.startswith(("cvt", "mov")):
            return lambda *values: _to_word(text, values)
        if text.startswith("{.reg .b16"):
            kind = TYPES["f16" if "cvt.f32.f16" in text else "bf16"]
            return lambda at: np.float32(self._bytes(at, 2).view(kind)[0])
        bits, is_shared = int(re.search(r"\.[bu](\d+) ", text)[1]), ".shared" in text
        kind = np.dtype(REGISTERS[(returns or takes)[-1]] if bits == 32 else f"u{bits // 8}")

        def load(at):
            values = self._bytes(at, len(returns) * kind.itemsize, is_shared).view(kind).tolist()
            return values if len(values) > 1 else values[0]

        def store(at, *values):
            self._bytes(at, len(values) * kind.itemsize, is_shared).view(kind)[:] = np.array(values)

        return load if returns else store


def _mma(lanes, depth, a_type, b_type):
    words = np.array([lane[:6] for lane in lanes], np.int32)
    a_parts, b_parts = (
        part.copy().view(TYPES[kind]).astype(np.float64).reshape(32, part.shape[1], depth // 8)
        for part, kind in ((words[:, :4], a_type), (words[:, 4:], b_type))
    )
    group, member = np.arange(32)[:, None] // 4, np.arange(32)[:, None] % 4
    ks = member * (depth // 8) + np.arange(depth // 8)
    a, b = np.empty((16, depth)), np.empty((depth, 8))
    for register in range(4):
        a[group + 8 * (register % 2), ks + depth // 2 * (register // 2)] = a_parts[:, register]
    for register in range(2):
        b[ks + depth // 2 * register, group] = b_parts[:, register]
    products = (a @ b)[group + np.array([0, 0, 8, 8]), 2 * member + [0, 1, 0, 1]]
    sums = np.array([lane[6:] for lane in lanes])
    return (sums + products).astype(sums.dtype)


def _to_word(text, values):
    if text.startswith("cvt.rni.s32"):
        return int(np.clip(np.rint(values[0]), -(2**31), 2**31 - 1))
    kind = np.float32 if text.startswith("mov") else TYPES[re.search(r"(\w+)x2", text)[1]]
    return int(np.array(values[::-1], np.float32).astype(kind).view(np.int32)[0])
