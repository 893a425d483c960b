"""Bayesian LeNet-300-100 at the paper's 245-75-25, and a network half the size of the L0 method's, beside that one."""

from pathlib import Path

from tasks import Outcome, create_small_task, load_suite_task, parse_suite_directory, report_by_size

LAYERS = ("inputs", "fc1", "fc2")
# Louizos et al. (2018), quoted at second hand as a range.
L0 = [Outcome(error, 267 * 88 + 89 * 33 + 34 * 10, "266-88-33") for error in (1.6, 1.8)]


def main(suite: Path | None) -> dict[str, list[Outcome]]:
    if suite:
        task = load_suite_task(suite, "mnist")
        paper_widths = (245, 75, 25)
        half_size_widths = (180, 60, 33)
        max_params = 13_300
        epochs, seeds = 30, 3
    else:
        task = create_small_task()
        paper_widths = (32, 20, 12)
        half_size_widths = (26, 20, 10)
        max_params = 900
        epochs = 3
        seeds = 1

    def run_seeds(seed_count: int, **options: object) -> list[Outcome]:
        return [task.evaluate_pruned(epochs=epochs, seed=seed, **options) for seed in range(seed_count)]

    outcomes = {"original": [task.evaluate_original()]} | ({"L0, quoted": L0} if suite else {})
    outcomes |= {
        "trimmed-bayes": run_seeds(seeds, method="trimmed-bayes", layer=dict(zip(LAYERS, paper_widths, strict=True))),
        "trimmed": run_seeds(seeds, method="trimmed", layer=dict(zip(LAYERS, half_size_widths, strict=True))),
        "trimmed, --max-params": run_seeds(1, method="trimmed", max_params=max_params, inputs=True, kind="fc"),
    }
    report_by_size("bayesian_lenet_300_100", outcomes)
    return outcomes


if __name__ == "__main__":
    main(parse_suite_directory(__doc__))
