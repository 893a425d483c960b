"""Run a network on an accelerator, keeping its weights and activations there between calls."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from nnslim.config.compute_budget import get_compute_budget
from nnslim.errors import NnslimError, RunError
from nnslim.formats.base import DifferentiableFunction, ModelGraph
from nnslim.formats.inputs import Feed
from nnslim.utils.tensors import has_device, run_in_float32, to_numpy, to_torch

Values = dict[str, Any]  # graph values by name: tensors, arrays, sequences of those, or Python scalars

MAX_WEIGHT_BYTES = 1 << 30  # the uploaded weights of all networks together
MAX_RESIDENT_BYTES = 1 << 30  # the results of one call that stay on the device


@dataclass(frozen=True)
class _Segment:
    """The torch form of the nodes between some provided values and some outputs."""

    function: DifferentiableFunction
    provided_names: list[str]
    external_names: list[str]  # results of preprocessing or random operators, which only `ModelGraph.run` computes
    weight_names: list[str]


@dataclass
class _DeviceState:
    """What is cached for one network. It must not refer to the network, which is its weak key."""

    device: str
    write_count: int = 0  # the entries of `ModelGraph.written_names` that have been applied
    weights: dict[str, torch.Tensor] = field(default_factory=dict)  # least recently used first
    weight_bytes: int = 0
    segments: dict[tuple[tuple[str, ...], ...], _Segment | None] = field(default_factory=dict)

    def discard_weight(self, name: str) -> None:
        if name in self.weights:
            self.weight_bytes -= self.weights.pop(name).nbytes


# Least recently used first. Accessed only inside `run_in_float32`, which holds a lock.
_device_states: WeakKeyDictionary[ModelGraph, _DeviceState] = WeakKeyDictionary()


class TensorExecutor:
    """Computes values of `network` on `device`, in float32 and without gradients.

    All executors of one network share its uploaded weights, which are freed with it. `ModelGraph.run` computes instead
    on the CPU, and wherever an operator has no torch form or the weights of one call exceed `MAX_WEIGHT_BYTES`.
    """

    def __init__(self, network: ModelGraph, device: str) -> None:
        self.network = network
        self.device = device
        self._uses_device = device != "cpu" and has_device(device)

    def upload_feeds(self, feeds: Iterable[Values]) -> list[Values]:
        """Return `feeds` with as many on the device as `MAX_RESIDENT_BYTES` allows, for use in several calls."""
        if not self._uses_device:
            return list(feeds)
        with run_in_float32():  # reports a full device
            return self._store_feeds(feeds)

    def run(self, feeds: Sequence[Values], output_names: Sequence[str]) -> list[Values]:
        """Like `ModelGraph.run`, but the results are tensors on the device, and arrays beyond `MAX_RESIDENT_BYTES`."""
        return self._run_and_collect(feeds, output_names, self._store_feeds)

    def run_to_host(self, feeds: Sequence[Values], output_names: Sequence[str]) -> list[Feed]:
        """Like `run`, but the results are arrays."""
        return self._run_and_collect(feeds, output_names, _download_feeds)

    def _run_and_collect(
        self, feeds: Sequence[Any], output_names: Sequence[str], collect: Callable[[Iterable[Values]], list[Any]]
    ) -> list[Any]:
        """Compute `output_names`, and pass the results to `collect`, which consumes them one feed at a time."""
        if not self._uses_device:
            return self.network.run(feeds, output_names)
        # An If may take an untraced branch, and a kernel may not exist for the device. If the cause is the input
        # instead, `ModelGraph.run` raises the error below.
        with contextlib.suppress(RunError), run_in_float32(), contextlib.suppress(NnslimError):
            state = self._get_device_state()
            computed_names = tuple(name for name in output_names if name not in feeds[0])
            key = (tuple(feeds[0]), computed_names)
            if key not in state.segments:
                state.segments[key] = None  # remains if the next line raises
                state.segments[key] = self._create_segment(feeds[0], computed_names)
            segment = state.segments[key]
            if segment and (weights := self._upload_weights(state, segment.weight_names)) is not None:
                results = self._iter_results(segment, feeds, weights)
                merged = (
                    {**feed, **dict(zip(computed_names, result, strict=True))}
                    for feed, result in zip(feeds, results, strict=True)
                )
                return collect({name: values[name] for name in output_names} for values in merged)
        host_results = self._run_on_host(feeds, output_names)
        with run_in_float32():
            return collect(host_results)

    def _run_on_host(self, feeds: Sequence[Values], output_names: Sequence[str]) -> list[Feed]:
        return self.network.run(_download_feeds(feeds), output_names)

    def _get_device_state(self) -> _DeviceState:
        """Return the network's state, marked as most recently used, without what `write_tensor` has outdated."""
        state = _device_states.pop(self.network, None)
        if state is None or state.device != self.device:
            state = _DeviceState(self.device)
        _device_states[self.network] = state
        for name in self.network.written_names[state.write_count :]:
            state.discard_weight(name)
            state.segments.clear()  # a function caches the stored tensors that are not passed to it
        state.write_count = len(self.network.written_names)
        return state

    def _create_segment(self, feed: Values, output_names: Sequence[str]) -> _Segment:
        """Raises `NnslimError` if an operator between `feed` and `output_names` has no torch form."""
        flow, structure = self.network.flow, self.network.structure
        function = self.network.to_differentiable(output_names, self.device, False, provided_names=feed.keys())
        nodes = [flow.nodes[index] for index in flow.find_required_nodes(output_names, feed)]
        consumed_names = dict.fromkeys([*(name for node in nodes for name in node.inputs), *output_names])
        statistic_names = {name for _, *pair in structure.batch_norm_statistics for name in pair}
        missing_names = [name for name in consumed_names if name not in feed]
        return _Segment(
            function=function,
            provided_names=[name for name in consumed_names if name in feed],
            external_names=[name for name in missing_names if name in function.inputs],
            weight_names=[name for name in missing_names if name in structure.parameters or name in statistic_names],
        )

    def _upload_weights(self, state: _DeviceState, names: Sequence[str]) -> dict[str, torch.Tensor] | None:
        """Return the weights `names` on the device, evicting the least recently used; None if they cannot all fit."""
        max_bytes = get_compute_budget().scale_memory(MAX_WEIGHT_BYTES)
        for name in names:
            if name in state.weights:
                state.weights[name] = state.weights.pop(name)
        required_bytes = sum(state.weights[name].nbytes for name in names if name in state.weights)
        arrays = {}
        for name in names:
            if name not in state.weights:
                arrays[name] = self.network.read_tensor(name)
                required_bytes += arrays[name].nbytes
                if required_bytes > max_bytes:
                    return None
        if arrays:
            _evict_weights(max_bytes - sum(array.nbytes for array in arrays.values()))
        for name, array in arrays.items():
            state.weights[name] = self._upload_value(array)
            state.weight_bytes += array.nbytes
        return {name: state.weights[name] for name in names}

    def _iter_results(
        self, segment: _Segment, feeds: Sequence[Values], weights: Mapping[str, torch.Tensor]
    ) -> Iterator[list[torch.Tensor]]:
        external_feeds: Sequence[Values] = [{}] * len(feeds)
        if segment.external_names:
            external_feeds = self._run_on_host(feeds, segment.external_names)
        for feed, external_values in zip(feeds, external_feeds, strict=True):
            inputs = {**{name: feed[name] for name in segment.provided_names}, **external_values}
            yield segment.function({**_map_values(self._upload_value, inputs), **weights})

    def _store_feeds(self, feeds: Iterable[Values]) -> list[Values]:
        """Move `feeds` to the device until `MAX_RESIDENT_BYTES` is reached, and the rest to the host."""
        free_bytes = get_compute_budget().scale_memory(MAX_RESIDENT_BYTES)
        stored_feeds = []
        for feed in feeds:
            free_bytes -= sum(_count_bytes(value) for value in feed.values())
            stored_feeds.append(_map_values(self._upload_value if free_bytes >= 0 else to_numpy, feed))
        return stored_feeds

    def _upload_value(self, value: Any) -> Any:
        """Move a tensor or a numeric array to the device. Other values, such as strings, pass through."""
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            value = to_torch(np.asarray(value, order="C"))
        return value.to(self.device) if isinstance(value, torch.Tensor) else value


def _evict_weights(max_bytes: int) -> None:
    """Discard the least recently used weights until those of all networks take at most `max_bytes`."""
    states = list(_device_states.values())
    excess_bytes = sum(state.weight_bytes for state in states) - max_bytes
    for state in states:
        while excess_bytes > 0 and state.weights:
            name, tensor = next(iter(state.weights.items()))
            excess_bytes -= tensor.nbytes
            state.discard_weight(name)
            state.segments.clear()


def _map_values(convert: Callable[[Any], Any], values: Values) -> dict[str, Any]:
    """Apply `convert` to each of `values`, or to each item of one that is a sequence."""
    return {
        name: [convert(item) for item in value] if isinstance(value, list | tuple) else convert(value)
        for name, value in values.items()
    }


def _download_feeds(feeds: Iterable[Values]) -> list[Feed]:
    return [_map_values(to_numpy, feed) for feed in feeds]


def _count_bytes(value: Any) -> int:
    return sum(map(_count_bytes, value)) if isinstance(value, list | tuple) else getattr(value, "nbytes", 0)
