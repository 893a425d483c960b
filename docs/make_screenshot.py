"""Regenerate output.svg from a real run. Run `make demo` first, and this script from the same directory."""

import os
import re
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

COMMANDS = ["prune digits.onnx --data train.csv --val test.csv --target digit --max-loss 1", "bench --batch 64"]

console = Console(record=True, width=88)
for command in COMMANDS:
    call, environment = [sys.executable, "-m", "nnslim", *command.split()], {"FORCE_COLOR": "1", "COLUMNS": "80"}
    run = subprocess.run(call, cwd="demo", env=os.environ | environment, capture_output=True, text=True, check=True)
    console.print(Text(f"$ nnslim {command}", "bold green"), Text.from_ansi(run.stdout.rstrip()), sep="\n", end="\n\n")
without_web_fonts = re.sub(r"@font-face \{.*?\}", "", console.export_svg(title="nnslim"), flags=re.DOTALL)
Path(__file__).with_name("output.svg").write_text(without_web_fonts, encoding="utf-8")
