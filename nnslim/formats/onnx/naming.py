"""Recover a layer's original module name from the names and metadata that the exporter wrote."""

import re

from nnslim.formats.onnx.graph import FlatGraph
from nnslim.graph.dependency_graph import Layer

_PARAMETER_NAME = re.compile(r"(.+)[./_](?:weight|kernel|bias)(?:\.original\d)?(?::0)?(_[^.]*)?")


def infer_layer_name(graph: FlatGraph, layer: Layer) -> str:
    """Return the module name of `layer`, from its parameter names, its exporter scopes or its node name."""
    node = graph.get_producer(layer.output)
    assert node is not None
    scopes = re.findall(r"'([^']*)'", node.metadata_props.get("pkg.torch.onnx.name_scopes", ""))
    scope = scopes[-2] if len(scopes) > 1 else ""
    if scope and graph.dataflow.use_counts[layer.weight.tensor] > 1 and not layer.weight.tensor.startswith(f"{scope}."):
        return scope  # a tied weight is stored under the name of its last user
    for view in filter(None, (layer.weight, layer.bias)):
        match = _PARAMETER_NAME.fullmatch(view.tensor)
        if match and (view is layer.weight or not match[2]):  # a copied bias has another layer's name
            return match[1].removesuffix(".parametrizations")
    if scope:
        return scope
    name = node.name or ""
    if name.startswith("/") and name.count("/") > 1:
        return _join_scopes(name.split("/")[1:-1])
    if "/" in name:  # TensorFlow: scope/layer/operator
        return name.split("/")[-2]
    return name or layer.weight.tensor


def _join_scopes(scopes: list[str]) -> str:
    """Join `scopes`, in which a numbered child repeats its parent: encoder/encoder.0/ff1 becomes encoder.0.ff1."""
    children = [*scopes[1:], ""]
    return ".".join(scope for scope, child in zip(scopes, children, strict=True) if not child.startswith(scope + "."))
