"""Recover which inputs feed each hidden unit of y = Σ ReLU(Wx), with the plain and the trimmed penalty."""

from itertools import islice, pairwise, repeat

import numpy as np
from common import create_subplots, is_quick, print_table, save_figure
from scipy.optimize import linear_sum_assignment

from nnslim.trimmed.penalty import TrimmingWeights, compute_shrink_factors
from nnslim.trimmed.solver import iterate_alternating_steps

FAN_IN = 4
SAMPLE_COUNT = 1000
ALPHA = 0.01
STEP = 0.1
RATE = 0.001
ITERATIONS = 30_000


def train_weights(X: np.ndarray, y: np.ndarray, start: np.ndarray, h: int) -> np.ndarray:
    def apply_proximal_step(theta: np.ndarray, weights: np.ndarray) -> np.ndarray:
        hidden = (theta.reshape(start.shape) @ X.T).clip(min=0)
        moved = theta - STEP * (((hidden > 0) * (hidden.sum(axis=0) - y)) @ X).ravel() / len(X)
        return moved * compute_shrink_factors(np.abs(moved), STEP * ALPHA * weights)

    steps = iterate_alternating_steps(
        start.ravel(), TrimmingWeights(start.size, h), apply_proximal_step, repeat(RATE, ITERATIONS)
    )
    for before, theta in pairwise(islice(steps, 499, None, 500)):
        if np.abs(theta - before).max() < 1e-3:
            break
    return theta.reshape(start.shape)


def align_units(estimate: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Permute the hidden units of `estimate` to match `truth`."""
    return estimate[linear_sum_assignment(np.linalg.norm(truth[:, None] - estimate, axis=-1))[1]]


def main(quick: bool) -> dict[tuple[str, str], list[list[float]]]:
    units, trials = (4, 1) if quick else (20, 5)
    figure, axes = create_subplots(2, 3)
    figure.set_figheight(2.8)
    scores: dict[tuple[str, str], list[list[float]]] = {}
    for trial in range(trials):
        rng = np.random.default_rng(trial)
        support = np.eye(units, dtype=bool).repeat(FAN_IN, axis=1)
        truth = support * rng.normal(size=support.shape)
        X = rng.normal(size=(SAMPLE_COUNT, units * FAN_IN))
        y = (X @ truth.T).clip(min=0).sum(axis=1)
        noise = rng.normal(0, 0.1, truth.shape)
        for (name, start), row in zip({"near-true": truth + noise, "random": noise}.items(), axes, strict=True):
            plotted_weights = {"truth": truth}
            for method, h in (("plain", 0), ("trimmed", support.sum())):
                plotted_weights[f"{method}, {name} start"] = estimate = align_units(
                    train_weights(X, y, start, h), truth
                )
                kept = np.abs(estimate) > 1e-3
                error = np.linalg.norm(estimate - truth) / np.linalg.norm(truth)
                scores.setdefault((name, method), []).append([(kept & support).sum(), (kept & ~support).sum(), error])
            for axis, (title, weights) in zip(row, plotted_weights.items(), strict=True) if trial == 0 else ():
                axis.imshow(np.abs(weights) ** 0.5, cmap="Greys", vmin=0, vmax=1.5)
                axis.set(title=title, xticks=[], yticks=[])
    rows = [
        [*key, *(", ".join(f"{v:.2g}" if v < 2 else f"{v:.0f}" for v in c) for c in np.transpose(s))]
        for key, s in scores.items()
    ]
    print_table(["start", "penalty", f"true weights kept, of {units * FAN_IN}", "false ones", "relative error"], rows)
    save_figure(figure, "input_structure")
    return scores


if __name__ == "__main__":
    main(is_quick(__doc__))
