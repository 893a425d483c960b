"""Registering a transform is enough for layer names, searches, timed runs and recipes to work with it."""

from dataclasses import dataclass, replace
from types import MappingProxyType

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from nnslim.graph.dependency_graph import Layer
from nnslim.transforms import registry
from nnslim.transforms.base import KindRules, Transform, TransformDimension
from tests.helpers.timed_runs import DATA, read_weights, save_confident_classifier


@dataclass(frozen=True, eq=False)
class DensityDimension(TransformDimension):
    """The percentage of a layer's weights that are nonzero."""

    kind = "density"

    layer: Layer

    @property
    def tensors(self):
        return [self.layer.weight.tensor]

    def get_cost_fraction(self, tensor, shape, setting):
        return setting / self.size


class SparsityTransform(Transform):
    kinds = MappingProxyType({"density": KindRules()})

    def find_dimensions(self, context):
        return [
            DensityDimension(f"{layer.name}.density", 100, layer)
            for layer in context.model.network.structure.layers[1:2]
        ]

    def estimate_errors(self, dimension, pruner):
        return np.linspace(1, 0, dimension.size + 1) ** 3, False

    def finalize_candidate(self, candidate, plan, context):
        network = candidate.network.replace_tensors({})
        for dimension, setting in plan.items():
            weight = network.read_tensor(dimension.layer.weight.tensor)
            threshold = np.quantile(np.abs(weight), 1 - setting / dimension.size)
            network.write_tensor(dimension.layer.weight.tensor, weight * (np.abs(weight) > threshold))
        return replace(candidate, network=network)


@pytest.fixture(autouse=True)
def registered_transform(isolated, monkeypatch):
    save_confident_classifier()
    registry.TRANSFORMS.append(SparsityTransform())
    yield
    registry.TRANSFORMS.pop()


def read_density(path):
    (weight,) = (tensor for tensor in onnx.load(path).graph.initializer if tensor.name == "fc2.weight")
    return round(100 * np.mean(numpy_helper.to_array(weight) != 0))


def test_layer_option_sets_new_dimension(cli):
    assert read_density(cli("prune model.onnx --layer fc2.density=30 --json").json["output"]) == 30


@pytest.mark.usefixtures("fake_clock", "few_rounds")
@pytest.mark.parametrize("effort", ["", "--time 3s"])
def test_search_sets_new_dimension_and_recipe_replays_it(cli, effort):
    result = cli(f"prune model.onnx {DATA} --kind density --max-loss 8 --json", effort).json
    (change,) = result["layers"]
    assert change["kind"] == "density" and change["after"] < 90
    if not result["steps"]:  # this transform does not keep its zeros in training
        assert read_density(result["output"]) == change["after"]
    cli("prune model.onnx --data train.csv --val test.csv -o replayed.onnx --config", result["recipe"])
    assert read_weights("replayed.onnx") == read_weights(result["output"])
