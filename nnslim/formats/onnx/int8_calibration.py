"""Collect the activation statistics that int8 patterns need, in one pass over the calibration feeds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from nnslim.formats.inputs import Feed
from nnslim.formats.onnx.executor import PartitionedExecutor
from nnslim.formats.onnx.graph import FlatGraph
from nnslim.quantization.observers import ChannelObserver, GramObserver, RangeObserver
from nnslim.utils.progress import track_progress

GramKey = tuple[str, tuple[int, ...]]  # an activation's name, and the kernel shape of its patches


@dataclass(frozen=True, kw_only=True)
class ActivationObservers:
    """The observers of a graph's activations, keyed by their names."""

    ranges: Mapping[str, RangeObserver]
    channels: Mapping[str, ChannelObserver]
    grams: Mapping[GramKey, GramObserver] = field(default_factory=dict)

    def observe_feeds(self, graph: FlatGraph, feeds: Sequence[Feed]) -> Self:
        """Run `graph` on each of `feeds`, and pass the activations to their observers."""
        observers: dict[str, list[RangeObserver | ChannelObserver | GramObserver]] = defaultdict(list)
        for observers_by_name in (self.ranges, self.channels):
            for name in observers_by_name:
                observers[name].append(observers_by_name[name])
        for (name, _), gram_observer in self.grams.items():
            observers[name].append(gram_observer)
        executor = PartitionedExecutor(graph)
        for feed in track_progress(feeds if observers else (), "Calibrating"):
            for name, array in executor.run([feed], list(observers))[0].items():
                if not np.isfinite(array).all():
                    array = np.nan_to_num(array, posinf=0, neginf=0)
                for observer in observers[name] if array.size else ():
                    observer.observe_batch(array)
        return self
