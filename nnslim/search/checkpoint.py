"""Saves the state of a timed search in a directory next to its output, so that `--resume` can continue it.

The directory holds `state.json` and one `.npz` file for each candidate that the state refers to. Plans are keyed by
dimension name. Nothing in it is pickled.
"""

import shutil
import time
import uuid
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from nnslim.config.recipe import RecipeStage
from nnslim.errors import NnslimError, UsageError
from nnslim.graph.dependency_graph import PruningGroup
from nnslim.graph.masks import PruningMask
from nnslim.search.candidates import ArchiveEntry, Trial
from nnslim.search.cost_model import CostModel
from nnslim.search.problem import SearchProblem
from nnslim.search.state import SearchState
from nnslim.transforms.base import Candidate, SearchDimension
from nnslim.utils.files import stage_output, write_text

DIRECTORY_SUFFIX = ".resume"
STATE_FILE_NAME = "state.json"
MAX_SAVING_TIME_FRACTION = 0.02  # of the run, for states that add no result
MIN_SAVE_INTERVAL_SECONDS = 2.0
UNITS_PREFIX, TENSOR_PREFIX = "units/", "tensor/"

NamedPlan = dict[str, int]


class _StoredTrial(BaseModel):
    plan: NamedPlan
    figures: dict[str, bool | int | float | str | None]


class _StoredCandidate(BaseModel):
    file_name: str
    plan: NamedPlan
    stages: list[str]


class _StoredEntry(BaseModel):
    candidate: _StoredCandidate
    trial: _StoredTrial
    rank: tuple[float, ...]


class StoredState(BaseModel):
    """The content of `state.json`."""

    version: Literal[1] = 1
    identity: str  # a digest of the model, the data and the options
    compute_budget: str
    cost_model: CostModel
    archive: list[_StoredEntry]
    history: list[_StoredTrial]
    nearest_failure: _StoredEntry | None
    sensitivities: dict[str, float] | None
    speedups: list[tuple[NamedPlan, float]]
    export_settings: NamedPlan | None
    student: _StoredCandidate | None
    target_plan: NamedPlan | None
    stride: float | None
    slope: float
    lr_scale: float | None
    elapsed_seconds: float


def get_checkpoint_directory(output: Path) -> Path:
    """Return the directory that holds the search state of the run that writes `output`."""
    return output.with_name(output.name + DIRECTORY_SUFFIX)


def read_stored_state(directory: Path) -> StoredState:
    """Return the state in `directory`, or raise an error that says why it cannot be resumed."""
    try:
        return StoredState.model_validate_json((directory / STATE_FILE_NAME).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise UsageError(f"There is no interrupted run in {directory}. Check -o, or leave out --resume.") from None
    except ValueError:
        raise _create_damage_error(directory) from None


def _create_damage_error(directory: Path) -> NnslimError:
    return NnslimError(f"{directory} is damaged or from another version of nnslim. Start again without --resume.")


def get_export_settings(
    stored: StoredState, dimensions: Mapping[str, SearchDimension]
) -> dict[SearchDimension, int] | None:
    """Return the stored int8 layers, which the search problem depends on."""
    return None if stored.export_settings is None else {dimensions[k]: v for k, v in stored.export_settings.items()}


@dataclass(frozen=True)
class _SavedCandidate:
    candidate: Candidate  # held, so that its `id` stays unique
    stored: _StoredCandidate


class SearchCheckpoint:
    """The directory of one run. `identity` and `compute_budget` are stored with each state."""

    def __init__(self, directory: Path, problem: SearchProblem, *, identity: str, compute_budget: str) -> None:
        self.directory = directory
        self._problem = problem
        self._identity = identity
        self._compute_budget = compute_budget
        self._names = {dimension: name for name, dimension in problem.dimensions_by_name.items()}
        self._saved: dict[int, _SavedCandidate] = {}
        self._start_time = time.monotonic()
        self._next_save_time = 0.0

    def save_if_due(self, state: SearchState) -> None:
        """Save `state` if its best result is new, or if enough time has passed since the last save."""
        best = state.archive.best
        if (best and id(best.candidate) not in self._saved) or time.monotonic() >= self._next_save_time:
            self.save_state(state)

    def save_state(self, state: SearchState) -> None:
        """Write `state`. A kill at any moment leaves this state or the previous one."""
        start_time = time.monotonic()
        self.directory.mkdir(exist_ok=True)
        entries = [*state.archive, *filter(None, [state.nearest_failure])]
        candidates = [*(entry.candidate for entry in entries), *filter(None, [state.student])]
        self._saved = {id(item): self._saved.get(id(item)) or self._save_candidate(item) for item in candidates}
        stored = StoredState(
            identity=self._identity,
            compute_budget=self._compute_budget,
            cost_model=state.cost_model,
            archive=[self._store_entry(entry) for entry in state.archive],
            history=[self._store_trial(trial) for trial in state.history],
            nearest_failure=self._store_entry(state.nearest_failure) if state.nearest_failure else None,
            sensitivities=self._key_by_name(state.sensitivities),
            speedups=[(self._key_by_name(plan), speedup) for plan, speedup in state.speedups],
            export_settings=self._key_by_name(state.export_settings),
            student=self._saved[id(state.student)].stored if state.student else None,
            target_plan=self._key_by_name(state.target_plan),
            stride=state.stride,
            slope=state.slope,
            lr_scale=state.lr_scale,
            elapsed_seconds=state.elapsed_seconds + start_time - self._start_time,
        )
        write_text(self.directory / STATE_FILE_NAME, stored.model_dump_json())
        used_names = {saved.stored.file_name for saved in self._saved.values()}
        for file in self.directory.glob("candidate-*.npz"):
            if file.name not in used_names:
                file.unlink()
        end_time = time.monotonic()
        interval = max(MIN_SAVE_INTERVAL_SECONDS, (end_time - start_time) / MAX_SAVING_TIME_FRACTION)
        self._next_save_time = end_time + interval

    def restore_state(self, stored: StoredState, initial_state: SearchState) -> SearchState:
        """Return `stored` as a state, with the archive settings of `initial_state`."""
        try:
            return replace(
                initial_state,
                cost_model=stored.cost_model,
                archive=replace(initial_state.archive, entries=tuple(map(self._restore_entry, stored.archive))),
                history=tuple(map(self._restore_trial, stored.history)),
                nearest_failure=self._restore_entry(stored.nearest_failure) if stored.nearest_failure else None,
                sensitivities=self._key_by_dimension(stored.sensitivities),
                speedups=tuple((self._key_by_dimension(plan), speedup) for plan, speedup in stored.speedups),
                student=self._restore_candidate(stored.student) if stored.student else None,
                target_plan=self._key_by_dimension(stored.target_plan),
                stride=stored.stride,
                slope=stored.slope,
                lr_scale=stored.lr_scale,
                elapsed_seconds=stored.elapsed_seconds,
            )
        except (OSError, KeyError, TypeError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise _create_damage_error(self.directory) from error

    def delete_directory(self) -> None:
        """Remove the saved state, once the run has ended."""
        if (self.directory / STATE_FILE_NAME).exists():
            shutil.rmtree(self.directory, ignore_errors=True)

    def _key_by_name(self, values: Mapping[SearchDimension, float] | None) -> Any:
        return None if values is None else {self._names[dimension]: value for dimension, value in values.items()}

    def _key_by_dimension(self, values: Mapping[str, float] | None) -> Any:
        dimensions = self._problem.dimensions_by_name
        return None if values is None else {dimensions[name]: value for name, value in values.items()}

    def _store_trial(self, trial: Trial) -> _StoredTrial:
        figures = {item.name: getattr(trial, item.name) for item in fields(trial) if item.name != "plan"}
        return _StoredTrial(plan=self._key_by_name(trial.plan), figures=figures)

    def _restore_trial(self, stored: _StoredTrial) -> Trial:
        # JSON has no infinity or NaN, so the figures of a non-finite output are stored as null.
        figures: dict[str, Any] = {
            name: np.inf if value is None and name != "required_sample_count" else value
            for name, value in stored.figures.items()
        }
        return Trial(plan=self._key_by_dimension(stored.plan), **figures)

    def _store_entry(self, entry: ArchiveEntry) -> _StoredEntry:
        candidate = self._saved[id(entry.candidate)].stored
        rank = tuple(np.nan_to_num(np.array(entry.rank, float), nan=np.finfo(float).max).tolist())
        return _StoredEntry(candidate=candidate, trial=self._store_trial(entry.trial), rank=rank)

    def _restore_entry(self, stored: _StoredEntry) -> ArchiveEntry:
        return ArchiveEntry(self._restore_candidate(stored.candidate), self._restore_trial(stored.trial), stored.rank)

    def _save_candidate(self, candidate: Candidate) -> _SavedCandidate:
        """Write the kept units, and each parameter that differs from the original's."""
        network, original = candidate.network, self._problem.context.model.network
        arrays = {UNITS_PREFIX + self._names[group]: units for group, units in candidate.mask.kept_units.items()}
        for name in filter(network.flow.use_counts.get, [*original.structure.parameters, *candidate.added_parameters]):
            tensor = network.read_tensor(name)
            if name in candidate.added_parameters or not np.array_equal(tensor, original.read_tensor(name)):
                arrays[TENSOR_PREFIX + name] = tensor
        file_name = f"candidate-{uuid.uuid4().hex}.npz"
        with stage_output(self.directory / file_name) as staged_path:
            np.savez(staged_path, allow_pickle=False, **arrays)
        stages = [str(stage) for stage in candidate.stages]
        stored = _StoredCandidate(file_name=file_name, plan=self._key_by_name(candidate.plan), stages=stages)
        return _SavedCandidate(candidate, stored)

    def _restore_candidate(self, stored: _StoredCandidate) -> Candidate:
        builder, dimensions = self._problem.tuner.builder, self._problem.dimensions_by_name
        with np.load(self.directory / Path(stored.file_name).name) as archive:
            arrays = dict(archive)
        kept_units = {
            group: arrays[UNITS_PREFIX + name]
            for name, group in dimensions.items()
            if isinstance(group, PruningGroup) and UNITS_PREFIX + name in arrays
        }
        mask = PruningMask(builder.model.network.structure, kept_units)
        plan = self._key_by_dimension(stored.plan)
        candidate = builder.finalize_candidate(builder.apply_plan(plan, reconstruct=False, mask=mask))
        for key, tensor in arrays.items():
            if key.startswith(TENSOR_PREFIX):
                candidate.network.write_tensor(key.removeprefix(TENSOR_PREFIX), tensor)
        candidate = replace(candidate, stages=[RecipeStage.parse(text) for text in stored.stages])
        self._saved[id(candidate)] = _SavedCandidate(candidate, stored)
        return candidate
