"""Let the config of a timm model describe a pruned one, through the constructor arguments in its `model_args`."""

from typing import Any

from nnslim.formats.huggingface.config import ConfigChanges, ConfigProber, patch_config


def add_timm_size_arguments(prober: ConfigProber, model: Any) -> None:
    """Add the depth and the feed-forward ratio of a timm transformer to `prober`, if its constructor takes them.

    A timm config names an architecture and omits these defaults, so there would be no key to change.
    """
    blocks = getattr(getattr(model, "timm_model", None), "blocks", None)
    if not blocks:
        return
    arguments: dict[str, float] = {"depth": len(blocks)}
    first_layer = getattr(getattr(blocks[0], "mlp", None), "fc1", None)
    if first_layer is not None and hasattr(first_layer, "in_features"):
        arguments["mlp_ratio"] = first_layer.out_features / first_layer.in_features
    for name, value in arguments.items():
        changes: ConfigChanges = {("model_args", name): value}
        if prober.probe_shapes(changes) == prober.shapes:
            prober.config_values = patch_config(prober.config_values, changes)
