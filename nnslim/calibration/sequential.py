"""Run a network incrementally from input to output, holding only the live values."""

from collections.abc import Sequence

from nnslim.formats.base import ModelGraph
from nnslim.formats.tensor_executor import TensorExecutor, Values


class SequentialRunner:
    """Runs each node of `network` once per feed, on `device`. `values` holds the live values of each feed."""

    def __init__(self, network: ModelGraph, feeds: Sequence[Values], device: str = "cpu") -> None:
        self.network = network
        self.values = list(feeds)
        self._executor = TensorExecutor(network, device)
        self._node_index = 0

    def run_until(self, output_name: str, *extra_names: str) -> list[Values]:
        """Run all nodes before the producer of `output_name`, and return the live values plus `extra_names`."""
        flow = self.network.flow
        stop_index = flow.producer_index[output_name]
        produced_names = [name for node in flow.nodes[self._node_index : stop_index] for name in node.outputs]
        live_names = [
            name
            for name in (*self.values[0], *produced_names)
            if flow.last_use_index.get(name, -1) >= stop_index and name in flow.input_dependent
        ]
        self.values = self._executor.run(self.values, list(dict.fromkeys([*live_names, *extra_names])))
        self._node_index = stop_index
        return self.values
