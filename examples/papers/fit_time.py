"""Milliseconds for one TrimmedLasso fit (h = k) and one skglm MCP fit at n = 1,000 and p = 512, interleaved."""

import time

import numpy as np
from common import is_quick, print_table
from simulation import DESIGNS, simulate_problem
from skglm import MCPRegression

from nnslim.trimmed.lasso import TrimmedLasso


def time_fit_ms(model: TrimmedLasso | MCPRegression, X: np.ndarray, y: np.ndarray) -> float:
    start = time.perf_counter()
    model.fit(X, y)
    return 1000 * (time.perf_counter() - start)


def main(quick: bool) -> dict[tuple[str, float], np.ndarray]:
    alphas, trials, repeats = ([0.3], 1, 1) if quick else ([1, 0.3, 0.1, 0.03, 0.01], 5, 3)
    medians = {}
    for design in DESIGNS:
        problems = [simulate_problem(design, 1000, 512, 32, trial) for trial in range(trials)]
        MCPRegression().fit(*problems[0][:2])  # compiles
        for alpha in alphas:
            models = TrimmedLasso(alpha, 32), MCPRegression(alpha, 2.5)
            times = [[time_fit_ms(model, X, y) for model in models] for X, y, _ in problems * repeats]
            medians[design, alpha] = np.median(times, axis=0)
    rows = [[design, *("{:.1f} / {:.1f}".format(*medians[design, alpha]) for alpha in alphas)] for design in DESIGNS]
    print_table(["trimmed / MCP", *(f"λ = {alpha}" for alpha in alphas)], rows)
    return medians


if __name__ == "__main__":
    main(is_quick(__doc__))
