"""Recovery and error as h moves away from the true sparsity k, and the h that cross-validation picks."""

import numpy as np
from common import create_subplots, is_quick, print_table, save_figure
from simulation import BASELINES, DESIGNS, Problem, fit_path, simulate_problem

from nnslim.trimmed.lasso import TrimmedLassoCV

COLUMNS = ("exact recovery", "true features largest", "median ℓ2 error")


def score_at_best_alpha(method: str, problems: list[Problem], h: int, k: int) -> list[float]:
    scores = []
    for problem in problems:
        thetas = fit_path(method, problem.X, problem.y, h, k)
        scores.append(
            [problem.is_recovered(thetas).any(), problem.is_ordered(thetas).any(), problem.compute_error(thetas).min()]
        )
    exact, ordered, errors = np.transpose(scores)
    return [exact.mean(), ordered.mean(), np.median(errors)]


def main(quick: bool) -> dict[tuple[str, int], list[float]]:
    n, p, k = 160, 256, 16
    hs, trials, validated_count = ([8, 16, 26], 3, 1) if quick else ([5, 8, 12, 14, 15, 16, 17, 20, 26], 50, 10)
    figure, axes = create_subplots(2, 3, sharey="col")
    scores = {}
    for design, row in zip(DESIGNS, axes, strict=True):
        problems = [simulate_problem(design, n, p, k, trial) for trial in range(trials)]
        scores |= {(design, h): score_at_best_alpha("trimmed", problems, h, k) for h in hs}
        baselines = {method: score_at_best_alpha(method, problems, 0, k) for method in BASELINES}
        for column, axis in enumerate(row):
            axis.plot(hs, [scores[design, h][column] for h in hs], "o-", label="trimmed")
            for index, (method, values) in enumerate(baselines.items(), 1):
                axis.axhline(values[column], color=f"C{index}", linestyle="--", label=method)
            axis.set(title=f"{design}, k = {k}", xlabel="h", ylabel=COLUMNS[column])
        rows = [[f"h = {h}", *scores[design, h]] for h in hs] + [[name, *values] for name, values in baselines.items()]
        print_table([design, *COLUMNS], rows)
        search = TrimmedLassoCV(8, hs, fit_intercept=False)
        print("TrimmedLassoCV chose h =", sorted(search.fit(X, y).h_ for X, y, _ in problems[:validated_count]), "\n")
    axes[0, 0].legend()
    save_figure(figure, "choice_of_h")
    return scores


if __name__ == "__main__":
    main(is_quick(__doc__))
