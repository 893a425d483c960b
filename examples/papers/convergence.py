"""The paper's algorithm against the difference-of-convex one of Khamaru and Wainwright, at equal step sizes."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from common import create_subplots, is_quick, print_table, save_figure
from simulation import RATE, Problem, create_proximal_step, iterate_alternating, simulate_problem

N = 100
P = 256
K = 16
H = 16
LAMBDAS = (0.5, 5, 10, 20)  # on the summed loss, so alpha = λ / N
RATES = (RATE, 1.0)
NAMES = (*(f"alternating, τ = {rate:g}" for rate in RATES), "DC")


def iterate_difference_of_convex(problem: Problem, alpha: float, theta: np.ndarray) -> Iterator[np.ndarray]:
    """The penalty is ‖θ‖₁ minus the h largest |θ|; the second part is linearised at each step."""
    step = create_proximal_step(problem, alpha)
    while True:
        largest = np.argsort(np.abs(theta))[-H:]
        linear_term = np.zeros(P)
        linear_term[largest] = -alpha * np.sign(theta[largest])
        yield (theta := step(theta, 1.0, linear_term))


def compute_objectives(problem: Problem, lam: float, steps: int) -> np.ndarray:
    """A row for each algorithm."""
    runs = [iterate_alternating(problem, lam / N, H, np.zeros(P), rate) for rate in RATES]
    runs.append(iterate_difference_of_convex(problem, lam / N, np.zeros(P)))
    thetas = np.array([list(islice(run, steps)) for run in runs])
    return ((thetas @ problem.X.T - problem.y) ** 2).sum(-1) / 2 + lam * np.sort(np.abs(thetas))[..., :-H].sum(-1)


def main(quick: bool) -> dict[float, np.ndarray]:
    trials, steps = (1, 1000) if quick else (10, 10_000)
    problems = [simulate_problem("non-incoherent", N, P, K, trial) for trial in range(trials)]
    figure, axes = create_subplots(1, len(LAMBDAS), sharey=True)
    histories = {}
    rows = []
    for lam, axis in zip(LAMBDAS, axes[0], strict=True):
        histories[lam] = values = np.array([compute_objectives(problem, lam, steps) for problem in problems])
        final_values = values[..., -1]
        convergence_steps = (values > final_values[..., None] * (1 + 1e-6)).sum(axis=-1)
        best = (final_values <= final_values.min(axis=1, keepdims=True) * (1 + 1e-6)).sum(axis=0)
        rows.append(
            [lam, *(f"{s:.0f}, best in {b}" for s, b in zip(np.median(convergence_steps, axis=0), best, strict=True))]
        )
        gaps = (values[0] - final_values[0].min()).clip(min=1e-10)
        axis.semilogy(gaps[:, : int(1.5 * convergence_steps[0].max())].T, label=NAMES)
        axis.set(title=f"λ = {lam}", xlabel="iteration")
    axes[0, 0].set_ylabel("F − lowest F reached")
    axes[0, 0].legend()
    print(f"Median iterations to within 1e-6 of the last objective, and trials of {trials} that ended lowest or tied")
    print_table(["λ", *NAMES], rows)
    save_figure(figure, "convergence")
    return histories


if __name__ == "__main__":
    main(is_quick(__doc__))
