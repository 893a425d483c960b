"""LeNet-300-100 pruned to 392-150-50: the trimmed group penalty against the plain one (h = 0), over λ."""

from pathlib import Path

from common import create_subplots, print_table, save_figure
from tasks import Outcome, create_small_task, format_errors, load_suite_task, parse_suite_directory

METHODS = {"trimmed": "trimmed", "group-l1": "h = 0"}
DEFAULT_LAMBDA = 0.3


def main(suite: Path | None) -> dict[tuple[str, float], list[Outcome]]:
    if suite:
        task = load_suite_task(suite, "mnist")
        widths = {"inputs": 392, "fc1": 150, "fc2": 50}
        epochs = 30
        seeds = 3
    else:
        task = create_small_task()
        widths = {"inputs": 32, "fc1": 8, "fc2": 8}
        epochs = 6
        seeds = 1

    def run_seeds(method: str, lam: float) -> list[Outcome]:
        count = seeds if (method, lam) == ("trimmed", DEFAULT_LAMBDA) else 1
        options = {"layer": widths, "method": method, "lam": None if lam == DEFAULT_LAMBDA else lam, "epochs": epochs}
        return [task.evaluate_pruned(seed=seed, **options) for seed in range(count)]

    lams = (DEFAULT_LAMBDA / 10, DEFAULT_LAMBDA)
    outcomes = {(method, lam): run_seeds(method, lam) for method in METHODS for lam in lams}
    original = task.evaluate_original()
    (figure, axes) = create_subplots(1, 1)
    for method, label in METHODS.items():
        points = [(lam, outcome.error) for lam in lams for outcome in outcomes[method, lam]]
        axes[0, 0].semilogx(*zip(*points, strict=True), "o", label=label)
    axes[0, 0].axhline(original.error, color="grey", linestyle="--", label="original")
    axes[0, 0].set(xlabel="λ", ylabel="test error, %")
    axes[0, 0].legend()
    rows = [["original", "", f"{original.params:,}", format_errors([original])]]
    rows += [
        [METHODS[method], lam, f"{results[0].params:,}", format_errors(results)]
        for (method, lam), results in outcomes.items()
    ]
    print_table(["penalty", "λ", "parameters", "test error, %"], rows)
    save_figure(figure, "lenet_300_100")
    return outcomes


if __name__ == "__main__":
    main(parse_suite_directory(__doc__))
