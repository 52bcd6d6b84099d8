"""Fit `hopper`'s cost model to the measurements, and report its regret. It needs nvcc, but no GPU.

python -m benchmarks.cost_model.fit [--write] [--only dense|weights] [MEASUREMENTS ...]

--write fits the constants of costs.h, then the network of correction.h to what is left, then the
constants for quantised weights, and puts all into the headers. Every fourth draw is held out of the
fits. Regret is how much slower the model's choice is than the best variant measured for the case.
"""

import argparse
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares, minimize

from benchmarks.cost_model.points import DENSE, MEASUREMENTS, WEIGHT_ONLY, Points
from pipeline import KERNELS

COSTS = KERNELS / "hopper" / "host" / "costs.h"
WEIGHT_ONLY_COSTS = KERNELS / "hopper" / "weights" / "host" / "costs.h"
NETWORK = COSTS.with_name("correction_weights.h")
NETWORK_HEADING = (
    "// Written by `python -m benchmarks.cost_model.fit --write`: a Neuron in each paragraph."
)
BRIDGES = {"dense": DENSE, "weights": WEIGHT_ONLY}
CONSTANT = re.compile(r"(?<=    double )(\w+) = ([\d.e+-]+);")

NOISE = 0.02  # errors beyond this count as outliers
PULL = 0.03  # towards the present constants, so that those which the data cannot tell stay put
FEWEST_RIVALS = 8  # among fewer variants, a choice shows little
NETWORKS, NEURONS, DECAY = 3, 24, 1e-5  # their mean errs less than any one of them


def fit_constants(points: Points, header: Path) -> np.ndarray:
    start = np.array([float(value) for _, value in CONSTANT.findall(header.read_text())])

    def residuals(logs: np.ndarray) -> np.ndarray:
        errors = np.log(points.estimate(start * np.exp(logs))[0] / points.times_us)
        return np.concatenate([points.weights**0.5 * points.levelled(errors), PULL * logs])

    logs = least_squares(
        residuals, np.zeros(len(start)), loss="soft_l1", f_scale=NOISE, max_nfev=25
    ).x
    return np.array([float(f"{each:.4g}") for each in start * np.exp(logs)])


def fit_network(points: Points, constants: np.ndarray, seed: int) -> np.ndarray:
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
    neurons[:, -2] -= neurons[:, :-2] @ centre
    return np.asarray(neurons)


def fit_correction(points: Points, constants: np.ndarray) -> np.ndarray:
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


def write_constants(constants: np.ndarray, header: Path) -> None:
    values = iter(constants)
    text = CONSTANT.sub(lambda found: f"{found[1]} = {next(values):g};", header.read_text())
    header.write_text(text)


def write_network(neurons: np.ndarray) -> None:
    rows = ("{" + ", ".join(f"{each:g}" for each in neuron) + "}," for neuron in neurons)
    paragraphs = (
        textwrap.fill(row, 100, subsequent_indent=" ", break_on_hyphens=False) for row in rows
    )
    NETWORK.write_text("\n".join([NETWORK_HEADING, "// clang-format off", *paragraphs, ""]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=[MEASUREMENTS])
    parser.add_argument("--write", action="store_true", help="fit first; otherwise only report")
    parser.add_argument("--only", choices=BRIDGES, help="leave the other model as it is")
    given = parser.parse_args()
    bridges = [BRIDGES[given.only]] if given.only else list(BRIDGES.values())
    if given.write:
        if DENSE in bridges and (points := Points(given.files, DENSE)).cases:
            write_constants(constants := fit_constants(points, COSTS), COSTS)
            write_network(fit_correction(points, constants))
        if WEIGHT_ONLY in bridges and (points := Points(given.files, WEIGHT_ONLY)).cases:
            write_constants(fit_constants(points, WEIGHT_ONLY_COSTS), WEIGHT_ONLY_COSTS)
    print("| Cases | Draws | Count | Mean regret | Worst |\n|---|---|---|---|---|")
    for bridge in bridges:
        for line in regret_lines(Points(given.files, bridge)):
            print(line)


if __name__ == "__main__":
    main()
