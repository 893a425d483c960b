"""The smallest network within 1 point of the original's test score, for each task of the suite.

python examples/benchmarks/headline.py DIRECTORY [TIME]

TIME is for the last column; the default is 2m. The models go to results/, and are scored by ONNX Runtime alone.
"""

import sys
import time
from pathlib import Path

from suite import iterate_tasks

import nnslim

RESULTS = Path("results")


def main(suite, time_limit="2m"):
    RESULTS.mkdir(exist_ok=True)
    columns = {"`--kind fc`": {"kind": "fc"}, "default": {}, f"`--time {time_limit}`": {"time": time_limit}}
    print("Parameters, with the test score and the seconds taken.\n")
    print(f"| task | original | {' | '.join(columns)} |\n|---|---:|{'---:|' * len(columns)}")
    for task in iterate_tasks(suite):
        cells = []
        for index, options in enumerate(columns.values()):
            start = time.perf_counter()
            path = RESULTS / f"{task.name}.headline{index}.onnx"
            size = nnslim.prune(task.onnx, output=path, **task.budget, **task.data, **options).params
            seconds = time.perf_counter() - start
            cells.append(f"{size.after:,} ({task.score(path):.2f}, {seconds:.0f} s)")
        print(f"| {task.name} | {size.before:,} ({task.score(task.onnx):.2f}) | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1], "suite"), *sys.argv[2:])
