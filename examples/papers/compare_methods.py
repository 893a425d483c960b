"""Remove 80% of each hidden layer with each method, given the same reconstruction, loss and epochs."""

from pathlib import Path

import numpy as np
from common import create_subplots, print_table, save_figure
from tasks import TARGETS, Outcome, create_small_task, format_errors, load_suite_task, parse_suite_directory

METHODS = {
    "l2": {"method": "l2"},
    "h = 0": {"method": "group-l1"},
    "h = 0, λ / 10": {"method": "group-l1", "lam": 0.03},
    "recon": {"method": "recon"},
    "trimmed": {"method": "trimmed"},
}


def main(suite: Path | None) -> dict[tuple[str, str], list[Outcome]]:
    tasks = {name: load_suite_task(suite, name) for name in TARGETS} if suite else {"digits": create_small_task()}
    figure, axes = create_subplots(1, len(tasks))
    outcomes = {}
    rows = []
    for (name, task), axis in zip(tasks.items(), axes[0], strict=True):
        epochs, seeds = (task.get_default_epochs(), 3) if suite else (3, 1)
        original = task.evaluate_original()
        for index, method in enumerate(METHODS):
            runs = [task.evaluate_pruned(pct=0.8, epochs=epochs, seed=seed, **METHODS[method]) for seed in range(seeds)]
            outcomes[name, method] = runs
            axis.plot(np.full(seeds, index), [outcome.error for outcome in runs], "o")
        axis.axhline(original.error, color="grey", linestyle="--")
        axis.set_xticks(range(len(METHODS)), METHODS, rotation=20)
        axis.set_title(f"{name}, {epochs} epochs")
        rows.append(
            [name, epochs, format_errors([original]), *(format_errors(outcomes[name, method]) for method in METHODS)]
        )
    axes[0, 0].set_ylabel("test error (dashed: original)")
    print("100 less the test accuracy or R²: the mean, and each seed's")
    print_table(["task", "epochs", "original", *METHODS], rows)
    kept = [
        [name, *(", ".join(str(outcome.epoch) for outcome in outcomes[name, m]) for m in METHODS)] for name in tasks
    ]
    print_table(["epoch kept", *METHODS], kept)
    save_figure(figure, "compare_methods")
    return outcomes


if __name__ == "__main__":
    main(parse_suite_directory(__doc__))
