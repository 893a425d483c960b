"""Recover a random sparse graph with the graphical lasso, plain and trimmed (h = the number of edges)."""

import numpy as np
from common import create_subplots, is_quick, print_table, save_figure

from nnslim.trimmed.graphical import TrimmedGraphicalLasso

ALPHAS = np.geomspace(1, 0.01, 11)
COLUMNS = ("recovery at any λ", "recovery at the validated λ", "Frobenius error there")


def generate_precision_matrix(p: int, rng: np.random.Generator) -> np.ndarray:
    """p edges of either sign, and a smallest eigenvalue of 0.3."""
    upper = np.zeros((p, p))
    pairs = np.transpose(np.triu_indices(p, 1))
    upper[*rng.choice(pairs, p, replace=False).T] = rng.uniform(0.3, 0.6, p) * rng.choice([-1, 1], p)
    return upper + upper.T + (0.3 - np.linalg.eigvalsh(upper + upper.T)[0]) * np.eye(p)


def run_trial(n: int, p: int, h: int, trial: int) -> list[float]:
    rng = np.random.default_rng(trial)
    truth = generate_precision_matrix(p, rng)
    X, held_out = rng.multivariate_normal(np.zeros(p), np.linalg.inv(truth), (2, n))
    models = [TrimmedGraphicalLasso(alpha, h).fit(X) for alpha in ALPHAS]
    exact = [((np.abs(model.precision_) > 1e-6) == (truth != 0)).all() for model in models]
    best_index = np.argmax([model.score(held_out) for model in models])
    return [any(exact), exact[best_index], np.linalg.norm(models[best_index].precision_ - truth)]


def main(quick: bool) -> dict[tuple[int, str], np.ndarray]:
    p, counts, trials = (10, [200, 1600], 2) if quick else (30, [100, 200, 400, 800, 1600], 20)
    methods = {"plain": 0, "trimmed": p}
    means = {
        (n, method): np.mean([run_trial(n, p, h, trial) for trial in range(trials)], axis=0)
        for n in counts
        for method, h in methods.items()
    }
    figure, axes = create_subplots(1, 3)
    for column, axis in enumerate(axes[0]):
        for method in methods:
            axis.semilogx(counts, [means[n, method][column] for n in counts], "o-", label=method)
        axis.set(title=COLUMNS[column], xlabel="n")
    axes[0, 0].legend()
    print_table(["n", "penalty", *COLUMNS], [[*key, *values] for key, values in means.items()])
    save_figure(figure, "graphical")
    return means


if __name__ == "__main__":
    main(is_quick(__doc__))
