"""Run an ATen program as a differentiable function of torch tensors."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import torch

from nnslim.formats.torch.program import AtenOp, AtenProgram, ExecutionPlan, NamedValues
from nnslim.formats.torch.recurrent import RECURRENT_OPS
from nnslim.utils.tensors import HALF_PRECISION_DTYPES

aten = torch.ops.aten


class DifferentiableProgram:
    """The DifferentiableFunction protocol for PyTorch."""

    def __init__(
        self,
        program: AtenProgram,
        *,
        input_dtypes: Mapping[str, torch.dtype],
        output_names: Sequence[str],
        device: str,
        training: bool,
        provided_names: Collection[str] = (),
    ) -> None:
        convert_op = _to_training_op if training else _to_eval_op
        ops = [
            convert_op(_allow_any_strides(program.ops[index]))
            for index in program.dataflow.find_required_nodes(output_names, provided_names)
        ]
        self.inputs = program.inputs
        self._output_names = output_names
        self._input_dtypes = input_dtypes
        self._plan = ExecutionPlan(ops, output_names, device, upcast=True)
        self._program = program
        self._device = device
        self._device_tensors: dict[str, torch.Tensor] = {}

    def __call__(
        self,
        values: Mapping[str, torch.Tensor],
        captured: dict[str, torch.Tensor] | None = None,
    ) -> list[torch.Tensor]:
        cast_inputs = {name: values[name].to(dtype) for name, dtype in self._input_dtypes.items() if name in values}
        inputs: NamedValues = {**values, **cast_inputs}
        results = self._plan.run(inputs, self._load_tensor, observe=(lambda value: value) if captured else None)
        if captured:
            captured.update({name: results[name] for name in captured.keys() & results.keys()})
        return [results[name] for name in self._output_names]

    def _load_tensor(self, name: str) -> torch.Tensor:
        if name not in self._device_tensors:
            tensor = self._program.tensors[name]
            dtype = torch.float32 if tensor.dtype in HALF_PRECISION_DTYPES else None
            self._device_tensors[name] = tensor.to(self._device, dtype)
        return self._device_tensors[name]


def _allow_any_strides(op: AtenOp) -> AtenOp:
    """Replace a view with a reshape, which also accepts a tensor in another memory format than the traced one."""
    return (
        replace(op, target=aten.reshape.default) if op.target in (aten.view.default, aten._unsafe_view.default) else op
    )


def _to_eval_op(op: AtenOp) -> AtenOp:
    """Run a recurrent op in training mode without dropout, since cuDNN has no backward pass in eval mode."""
    return op.replace_named_args(train=True, dropout=0.0) if op.kind in RECURRENT_OPS else op


def _to_training_op(op: AtenOp) -> AtenOp:
    """Set the training flag of a dropout, batch norm or recurrent op that was traced in eval mode."""
    if op.kind.endswith("dropout"):
        return op.replace_args({2: True})
    if op.kind == "_native_batch_norm_legit_no_training":
        args = (*op.args[:5], True, *op.args[5:], False)
        return AtenOp(aten.batch_norm.default, args, outputs=op.outputs[:1])
    if op.kind in RECURRENT_OPS:
        return op.replace_named_args(train=True)
    return op.replace_args({5: True}) if op.kind == "batch_norm" else op
