"""Does one epoch after reconstruction match a full retraining from scratch, with 80% of every hidden layer removed?

python examples/papers/tabular_retraining.py SHARED [--quick]

The sweeps go to results/, and resume if interrupted.
"""

import argparse
from pathlib import Path

from common import RESULTS, print_table
from scipy import stats

import nnslim

TASKS = {"mnist": ("y", 12), "letter": ("lettr", 25), "california": ("median_house_value", 30)}  # target, epochs


def compare_with_retraining(suite, task, epochs, seeds):
    (train,) = suite.glob(f"{task}_train.*")
    (test,) = suite.glob(f"{task}_test.*")
    study = nnslim.sweep(
        suite / f"{task}.state.pt",
        arch=f"{suite / 'networks.py'}:{task}",
        data=train,
        val=test,
        target=TASKS[task][0],
        cuts=[0.8],
        arms=["tune", "A1"],
        epochs=1,
        retrain_epochs=epochs,
        repeat=seeds,
        output=RESULTS / f"{task}.{epochs}-epochs",
    )
    (tuned,), (retrained,) = (study.group_points_by_arm()[arm] for arm in ("tune 1", "A1"))
    scores = (f"{100 * p.score:.2f} ({100 * p.score_min:.2f} to {100 * p.score_max:.2f})" for p in (tuned, retrained))
    low, high = stats.ttest_rel(tuned.scores, retrained.scores).confidence_interval()
    lead = f"{100 * (tuned.score - retrained.score):+.2f} ({100 * low:+.2f} to {100 * high:+.2f})"
    return task, f"{tuned.params:,}", f"{100 * study.original_score:.2f}", *scores, epochs, lead


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path, help="the directory that holds suite/")
    parser.add_argument("--quick", action="store_true", help="one task, two seeds, two epochs")
    options = parser.parse_args()
    RESULTS.mkdir(exist_ok=True)
    runs = [("california", 2, 2)] if options.quick else [(task, epochs, 10) for task, (_, epochs) in TASKS.items()]
    header = (
        "task",
        "parameters",
        "original",
        "reconstruction and 1 epoch",
        "from scratch",
        "its epochs",
        "lead, 95% interval",
    )
    print_table(header, (compare_with_retraining(options.shared / "suite", *run) for run in runs))


if __name__ == "__main__":
    main()
