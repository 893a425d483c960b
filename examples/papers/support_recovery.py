"""How often trimmed lasso (h = k), SCAD, MCP and lasso find exactly the true support."""

import numpy as np
from common import create_subplots, is_quick, print_table, save_figure
from simulation import ALPHAS, DESIGNS, METHODS, Problem, compute_validation_errors, fit_path, simulate_problem

SMALL = ALPHAS < 0.11
WEAK_SIGNAL = 0.8


def measure_recovery(problems: list[Problem], k: int, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By method: each problem's success at each allowed λ, and the rate at the cross-validated one."""
    recoveries = []
    validated = []
    for method in METHODS:
        hits = [problem.is_recovered(fit_path(method, problem.X, problem.y, k, k))[allowed] for problem in problems]
        # Where no λ works, neither does the one that cross-validation would choose.
        chosen = [
            row.any() and row[compute_validation_errors(method, problem, k)[allowed].argmin()]
            for problem, row in zip(problems, hits, strict=True)
        ]
        recoveries.append(hits)
        validated.append(np.mean(chosen))
    return np.array(recoveries), np.array(validated)


def format_cells(any_alpha: np.ndarray, validated: np.ndarray) -> list[str]:
    return [f"{100 * a:.0f} / {100 * b:.0f}" for a, b in zip(any_alpha, validated, strict=True)]


def run_sample_size_experiment(
    sizes: list[tuple[int, int, int]], counts: list[int]
) -> dict[tuple[str, int, int], np.ndarray]:
    figure, axes = create_subplots(2, len(sizes), sharey=True)
    rates = {}
    rows = []
    for design, row in zip(DESIGNS, axes, strict=True):
        for (p, k, trials), axis in zip(sizes, row, strict=True):
            for n in counts:
                recoveries, validated = measure_recovery(
                    [simulate_problem(design, n, p, k, t) for t in range(trials)], k, ALPHAS > 0
                )
                rates[design, p, n] = np.array([recoveries.any(axis=2).mean(axis=1), validated])
                rows.append([design, f"{p}, {k}", trials, n, *format_cells(*rates[design, p, n])])
            for index, method in enumerate(METHODS):
                any_alpha, validated = np.transpose([rates[design, p, n][:, index] for n in counts])
                axis.plot(counts, any_alpha, "o-", color=f"C{index}", label=method)
                axis.plot(counts, validated, ":", color=f"C{index}")
            axis.set(title=f"{design}, p = {p}, k = {k}", xlabel="n")
        row[0].set_ylabel("recovery (dotted: cross-validated)")
    axes[0, -1].legend()
    print("Recovery in percent, at any λ / at the cross-validated λ")
    print_table(["design", "p, k", "trials", "n", *METHODS], rows)
    save_figure(figure, "support_recovery")
    return rates


def run_weak_signal_experiment(trials: int) -> None:
    figure, axes = create_subplots(1, 2, sharey=True)
    rows = []
    for design, axis in zip(DESIGNS, axes[0], strict=True):
        recoveries, validated = measure_recovery(
            [simulate_problem(design, 1000, 128, 8, t, WEAK_SIGNAL) for t in range(trials)], 8, SMALL
        )
        rows.append([design, trials, *format_cells(recoveries.any(axis=2).mean(axis=1), validated)])
        axis.plot(np.log10(ALPHAS[SMALL]), recoveries.mean(axis=1).T, "o-", label=METHODS)
        axis.set(title=f"{design}, weak signal", xlabel="log₁₀ λ", ylabel="recovery")
    axes[0, 0].legend()
    print(f"The same with signal standard deviation {WEAK_SIGNAL} and λ ≤ 0.1")
    print_table(["design", "trials", *METHODS], rows)
    save_figure(figure, "small_regime")


def main(quick: bool) -> dict[tuple[str, int, int], np.ndarray]:
    run_weak_signal_experiment(2 if quick else 50)
    if quick:
        return run_sample_size_experiment([(128, 8, 4)], [100, 500])
    return run_sample_size_experiment([(128, 8, 100), (256, 16, 20), (512, 32, 10)], [100, 250, 500, 1000])


if __name__ == "__main__":
    main(is_quick(__doc__))
