"""Make a mixture of experts traceable: every expert processes every token, scaled by its routing weight."""

from types import MethodType
from typing import Any

import torch
from torch import nn

from nnslim.formats.torch.modules import copy_module


def densify_experts(model: nn.Module) -> tuple[nn.Module, dict[str, float]]:
    """Return the model to trace, and the fraction of tokens routed to each expert, by the path of the experts module.

    The dict is filled when the returned model runs.
    """
    paths = [
        path
        for path, submodule in model.named_modules()
        if hasattr(submodule, "_apply_gate") and not getattr(submodule, "has_post_expert_norm", False)
    ]
    if paths:
        model = copy_module(model)
    token_fractions: dict[str, float] = {}
    for path in paths:

        def forward(
            experts: Any,
            inputs: torch.Tensor,
            expert_indices: torch.Tensor,
            routing_weights: torch.Tensor,
            path: str = path,
        ) -> Any:
            token_fractions[path] = expert_indices.shape[-1] / len(experts.down_proj)
            return _run_all_experts(experts, inputs, expert_indices=expert_indices, routing_weights=routing_weights)

        submodule = model.get_submodule(path)
        submodule.forward = MethodType(forward, submodule)
    return model, token_fractions


def _run_all_experts(
    experts: Any, inputs: torch.Tensor, *, expert_indices: torch.Tensor, routing_weights: torch.Tensor
) -> torch.Tensor:
    def apply_projection(values: torch.Tensor, weight_name: str, index: int) -> torch.Tensor:
        weight = getattr(experts, weight_name)[index]
        return values @ weight if experts.is_transposed else nn.functional.linear(values, weight)

    has_gate = getattr(experts, "has_gate", True)
    up_projection_name = "gate_up_proj" if has_gate else "up_proj"
    output = torch.zeros_like(inputs)
    for index in range(len(experts.down_proj)):
        token_weights = (routing_weights * (expert_indices == index)).sum(-1, keepdim=True).to(inputs.dtype)
        hidden = apply_projection(inputs, up_projection_name, index)
        if experts.has_bias:
            hidden = hidden + getattr(experts, f"{up_projection_name}_bias")[index]
        hidden = experts._apply_gate(hidden) if has_gate else experts.act_fn(hidden)
        # Scale before the projection, so that reconstruction weights each token as the router does.
        output = output + apply_projection(hidden * token_weights, "down_proj", index)
        if experts.has_bias:
            output = output + token_weights * experts.down_proj_bias[index]
    return output
