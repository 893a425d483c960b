"""Prepare an Ultralytics model for pruning, and write the pickled module that `ultralytics.YOLO` opens."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from nnslim.formats.torch.checkpoint_entries import StateDict
from nnslim.formats.torch.checkpoint_layout import CheckpointLayout
from nnslim.formats.torch.modules import copy_module

KEPT_KEYS = ("train_args", "version", "license", "docs")
DEFAULT_IMAGE_SIZE = 640
TASKS_BY_HEAD = {"Segment": "segment", "Pose": "pose", "OBB": "obb", "Classify": "classify"}


def is_ultralytics_model(module: Any) -> bool:
    """Return whether `module` has the attributes of a model that Ultralytics builds from a YAML file."""
    has_attributes = all(hasattr(module, name) for name in ("yaml", "stride", "names"))
    return has_attributes and isinstance(getattr(module, "_modules", {}).get("model"), nn.Sequential)


def unwrap_model(module: nn.Module) -> nn.Module:
    """Return the network inside a `ultralytics.YOLO` object, and any other module unchanged."""
    network = module._modules.get("model")
    return network if network is not None and "ckpt" in vars(module) and is_ultralytics_model(network) else module


def prepare_loaded_model(module: nn.Module, layout: "UltralyticsLayout") -> None:
    """Undo what Ultralytics does to store `module`: half precision, frozen parameters, and separate arguments."""
    module.float()
    vars(module)["args"] = _get_arguments(module) | dict(layout.entries.get("train_args") or {})
    if not any(parameter.requires_grad for parameter in module.parameters()):
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(".dfl." not in name)  # the box decoder's weights are constants


def set_export_mode(module: Any, is_enabled: bool) -> None:
    """Make the head return only its predictions. Otherwise the feature maps are outputs too, and keep their widths."""
    module.model[-1].export = is_enabled


def _get_arguments(module: Any) -> dict[str, Any]:
    """Return the training arguments of `module`, which are a dict or a namespace."""
    arguments = getattr(module, "args", {})
    return dict(arguments if isinstance(arguments, Mapping) else vars(arguments))


def get_image_size(module: nn.Module) -> list[int]:
    """Return the height and width that `module` was trained at."""
    size = _get_arguments(module).get("imgsz") or DEFAULT_IMAGE_SIZE
    sizes = [size] if isinstance(size, int) else list(size)
    return [sizes[0], sizes[-1]]


def build_metadata(module: Any) -> dict[str, str]:
    """Return the entries that Ultralytics stores in the metadata of an ONNX export."""
    head_name = type(module.model[-1]).__name__
    task = next((task for name, task in TASKS_BY_HEAD.items() if name in head_name), "detect")
    return {
        "stride": str(int(max(module.stride))),
        "names": str(module.names),
        "task": str(vars(module).get("task") or task),
        "imgsz": str(get_image_size(module)),
        "head": head_name,
    }


@dataclass(frozen=True, kw_only=True)
class UltralyticsLayout(CheckpointLayout):
    """The pickled module in half precision, as Ultralytics leaves it when training ends."""

    entries: Mapping[str, Any]
    needs_trust_code: bool = True

    @classmethod
    def from_checkpoint(cls, content: Any) -> "UltralyticsLayout":
        return cls(entries={key: content[key] for key in KEPT_KEYS if isinstance(content, Mapping) and key in content})

    @classmethod
    def from_module(cls, module: nn.Module) -> "UltralyticsLayout":
        return cls(entries={"train_args": _get_arguments(module)})

    def build_content(
        self, module: nn.Module, extra_tensors: StateDict, constructor_kwargs: Mapping[str, Any]
    ) -> dict[str, Any]:
        model = copy_module(module).half()
        set_export_mode(model, False)
        block: Any
        for block in model.modules():
            if hasattr(block, "forward_split") and hasattr(block, "c"):  # C2f reads this width only when exported
                block.c = block.cv1.conv.out_channels // 2
        return {**self.entries, "epoch": -1, "model": model, "ema": None, "optimizer": None}

    def get_usage_notes(self, module: nn.Module, path: Path, constructor_kwargs: Mapping[str, Any]) -> list[str]:
        return [
            f"Load it with ultralytics.YOLO({str(path)!r}).",
            "Its train() rebuilds the original widths from the YAML, unless the trainer's get_model returns `weights`.",
        ]
