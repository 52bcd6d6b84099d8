"""Fit `hopper`'s cost model to the measurements, and report its regret. It needs nvcc, but no GPU.

python -m benchmarks.cost_model.fit [--write] [--only PART]... [MEASUREMENTS ...]

--write fits each part's constants, then its network to what is left, and puts all into the headers.
`batches` and `microscaled` build on the constants of `dense`, so refit them along with it. Every
fourth draw is held out of the fits. Regret is how much slower the model's choice is than the best
variant measured for the case.
"""

import argparse
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares, minimize

from benchmarks.cost_model.points import DENSE, EVERY_FAMILY, MEASUREMENTS, WEIGHT_ONLY, Points
from pipeline import KERNELS

COSTS = KERNELS / "hopper" / "host" / "costs.h"
WEIGHT_ONLY_COSTS = KERNELS / "hopper" / "weights" / "host" / "costs.h"
NETWORKS_FOLDER = COSTS.with_name("networks")
NETWORK_HEADING = (
    "// Written by `python -m benchmarks.cost_model.fit --write`: a Neuron in each paragraph."
)
# How much a case of each family counts in a part's fit.
SHARES = {
    "dense": {"dense": 1.0, "batches": 1.0},
    "batches": {"batches": 1.0, "dense": 0.1},
    "microscaled": {"microscaled": 1.0},
    "weights": EVERY_FAMILY,
}
CONSTANT = re.compile(r"(?<=    double )(\w+) = ([\d.e+-]+);")

NOISE = 0.02  # errors beyond this count as outliers
PULL = 0.03  # towards the present constants, so that those which the data cannot tell stay put
FEWEST_RIVALS = 8  # among fewer variants, a choice shows little
NETWORKS, NEURONS, DECAY = 3, 24, 1e-5  # their mean errs less than any one of them


def read_constants(header: Path) -> dict[str, float]:
    return {name: float(value) for name, value in CONSTANT.findall(header.read_text())}


def fit_constants(points: Points, header: Path, prefix: str = "") -> dict[str, float]:
    """Only those whose names start with `prefix` move."""
    present = read_constants(header)
    free = [name for name in present if name.startswith(prefix)]
    start = np.array([present[name] for name in free])

    def residuals(logs: np.ndarray) -> np.ndarray:
        constants = present | dict(zip(free, start * np.exp(logs), strict=True))
        errors = np.log(points.estimate(constants)[0] / points.times_us)
        return np.concatenate([points.weights**0.5 * points.levelled(errors), PULL * logs])

    logs = least_squares(
        residuals, np.zeros(len(start)), loss="soft_l1", f_scale=NOISE, max_nfev=25
    ).x
    return present | dict(zip(free, start * np.exp(logs), strict=True))


def fit_network(points: Points, constants: dict[str, float], seed: int) -> np.ndarray:
    """A row for each neuron: its weights, its bias and the weight of its output."""
    estimates_us, traits = points.estimate(constants)
    wanted, weights = np.log(points.times_us / estimates_us), points.weights / points.weights.sum()
    centre = traits.mean(axis=0)
    inputs = np.c_[traits - centre, np.ones(len(traits))].astype(np.float32)

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        neurons = flat.reshape(NEURONS, -1).astype(np.float32)
        hidden = np.maximum(inputs @ neurons[:, :-1].T, 0)
        errors = points.levelled(hidden @ neurons[:, -1] - wanted)
        smooth = np.hypot(errors, NOISE)
        slopes = (weights * points.levelled(errors / smooth)).astype(np.float32)
        inner = ((hidden > 0) * slopes[:, None]).T @ inputs * neurons[:, -1:]
        gradient = np.c_[inner, slopes @ hidden].ravel() + 2 * DECAY * flat
        return weights @ smooth + DECAY * flat @ flat, gradient

    start = np.random.default_rng(seed).normal(0, 0.1, NEURONS * (inputs.shape[1] + 1))
    found = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 600, "ftol": 0})
    neurons = found.x.reshape(NEURONS, -1)
    neurons[:, :-2] *= np.ptp(traits, axis=0) > 0  # or a trait that never varied counts at random
    neurons[:, -2] -= neurons[:, :-2] @ centre
    return np.asarray(neurons)


def fit_correction(points: Points, constants: dict[str, float]) -> np.ndarray:
    neurons = np.vstack([fit_network(points, constants, seed) for seed in range(NETWORKS)])
    neurons[:, -1] /= NETWORKS
    return neurons.round(4)


def regret_lines(points: Points) -> Iterator[str]:
    estimates_us = points.ranked_us()
    groups: dict[tuple[str, bool], list[float]] = {}
    for case in (each for each in points.cases if len(each.variants) >= FEWEST_RIVALS):
        times_us = points.times_us[case.points]
        regret = times_us[estimates_us[case.points].argmin()] / times_us.min()
        groups.setdefault((case.group, case.held_out), []).append(regret)
    for (group, held_out), regrets in sorted(groups.items()):
        mean, worst = np.exp(np.log(regrets).mean()) - 1, max(regrets) - 1
        draws = "held out" if held_out else "fitted"
        yield f"| {group} | {draws} | {len(regrets)} | {mean:.1%} | {worst:.1%} |"


def write_constants(constants: dict[str, float], header: Path) -> None:
    text = CONSTANT.sub(lambda each: f"{each[1]} = {constants[each[1]]:.4g};", header.read_text())
    header.write_text(text)


def write_network(neurons: np.ndarray, header: Path) -> None:
    rows = ("{" + ", ".join(f"{each:g}" for each in neuron) + "}," for neuron in neurons)
    paragraphs = (
        textwrap.fill(row, 100, subsequent_indent=" ", break_on_hyphens=False) for row in rows
    )
    header.write_text("\n".join([NETWORK_HEADING, "// clang-format off", *paragraphs, ""]))


def refit(part: str, files: list[Path]) -> None:
    bridge, header = (WEIGHT_ONLY, WEIGHT_ONLY_COSTS) if part == "weights" else (DENSE, COSTS)
    points = Points(files, bridge, SHARES[part])
    if not points.cases:
        return
    if part != "batches":
        prefix = "micro_" if part == "microscaled" else ""
        write_constants(fit_constants(points, header, prefix), header)
    if part != "weights":
        neurons = fit_correction(points, read_constants(header))
        write_network(neurons, NETWORKS_FOLDER / f"{part}.h")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=[MEASUREMENTS])
    parser.add_argument("--write", action="store_true", help="fit first; otherwise only report")
    parser.add_argument("--only", choices=SHARES, action="append", help="fit no other part")
    given = parser.parse_args()
    for part in SHARES:
        if given.write and part in (given.only or SHARES):
            refit(part, given.files)
    print("| Cases | Draws | Count | Mean regret | Worst |\n|---|---|---|---|---|")
    for bridge in (DENSE, WEIGHT_ONLY):
        for line in regret_lines(Points(given.files, bridge)):
            print(line)


if __name__ == "__main__":
    main()
