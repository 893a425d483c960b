"""Where the paper's algorithm ends from random starts, beside SCAD, MCP and lasso from the same starts."""

from itertools import islice, pairwise

import numpy as np
from common import create_subplots, is_quick, print_table, save_figure
from simulation import BASELINES, DESIGNS, METHODS, ZERO, Problem, fit_method, iterate_alternating, simulate_problem

RECORD_INTERVAL = 20
MAX_ITERATIONS = 40_000


def compute_trajectory(problem: Problem, alpha: float, h: int, start: np.ndarray) -> np.ndarray:
    thetas = [start]
    for before, theta in pairwise(
        islice(iterate_alternating(problem, alpha, h, start), 0, MAX_ITERATIONS, RECORD_INTERVAL)
    ):
        thetas.append(theta)
        if np.abs(theta - before).max() < 1e-5:
            break
    return np.array(thetas)


def main(quick: bool) -> dict[tuple[str, str], np.ndarray]:
    (n, p, k), count = ((60, 40, 5), 3) if quick else ((160, 256, 16), 50)
    alpha = np.sqrt(2 * np.log(p) / n)
    starts = np.random.default_rng(0).normal(size=(count, p))
    figure, axes = create_subplots(2, 2, sharey=True)
    errors = {}
    rows = []
    for design, (left, right) in zip(DESIGNS, axes, strict=True):
        problem = simulate_problem(design, n, p, k, trial=0)
        runs = [compute_trajectory(problem, alpha, k, start) for start in starts]
        final_estimates = {"trimmed": [run[-1] for run in runs]}
        final_estimates |= {
            method: [fit_method(method, problem.X, problem.y, alpha, k, start) for start in starts]
            for method in BASELINES
        }
        final_estimates["TrimmedLasso"] = [fit_method("trimmed", problem.X, problem.y, alpha, k, starts[0])]
        for run in runs:
            left.plot(
                RECORD_INTERVAL * np.arange(len(run)),
                np.log(problem.compute_error(run)),
                "C0",
                alpha=0.3,
                linewidth=0.7,
            )
        for index, (method, estimates) in enumerate(final_estimates.items()):
            thetas = np.array(estimates)
            errors[design, method] = logs = np.log(problem.compute_error(thetas))
            right.plot(index + np.linspace(-0.2, 0.2, len(logs)), logs, ".")
            supports = len(np.unique(np.abs(thetas) > ZERO, axis=0))
            percentiles = " / ".join(f"{value:.2f}" for value in np.percentile(logs, [0, 50, 100]))
            rows.append([design, method, supports, f"{problem.is_ordered(thetas).sum()} of {len(thetas)}", percentiles])
        left.set(title=f"{design}: trimmed", xlabel="iteration", ylabel="log ℓ2 error")
        right.set_xticks(range(len(final_estimates)), [*METHODS, "estimator"])
        right.set_title("where each start ends")
        print(f"{design}: λ = {alpha:.2f}, smallest true coefficient {np.abs(problem.truth[:k]).min():.2f}")
    print_table(["design", "method", "supports", "true features largest", "log error: min / median / max"], rows)
    save_figure(figure, "stationary_points")
    return errors


if __name__ == "__main__":
    main(is_quick(__doc__))
