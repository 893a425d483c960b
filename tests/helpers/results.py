"""Inspection of CLI results and of the working directory."""

from pathlib import Path


def get_widths(run):
    return {layer["name"]: layer["after"] for layer in run.json["layers"]}


def snapshot_directory():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
