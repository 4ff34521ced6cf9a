"""Messages between stages: a header in JSON from host to host, then tensors from device to device.

A host that reads a header knows the shapes that follow, so any micro-batch may have any. Sending
never waits. Messages from one stage arrive in order, and those that come early are kept.
"""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.comm import Transport
from meshwright.pipeline.schedules import Action


class Form(NamedTuple):
    """All of a tensor but its values, as JSON."""

    dtype: str
    shape: list[int]
    order: list[int]  # of its dims in memory, on which the model's later views may rely

    @staticmethod
    def of(tensor: Tensor) -> "Form":
        dims = list(range(tensor.dim()))
        if not tensor.is_contiguous() and 0 not in tensor.stride():
            dims.sort(key=tensor.stride, reverse=True)
        return Form(str(tensor.dtype).removeprefix("torch."), list(tensor.shape), dims)

    def empty(self, device: torch.device) -> Tensor:
        dtype = getattr(torch, self.dtype)
        return torch.empty_permuted(self.shape, self.order, dtype=dtype, device=device)


@dataclass
class Message:
    note: Any = None  # JSON
    tensors: list[Tensor | None] = field(default_factory=list)  # they arrive as leaves of autograd
    failed: bool = False  # whether it only says that there will be no such message


class Post:
    def __init__(self, device: Transport, host: Transport) -> None:
        self._device, self._host = device, host
        self._arrived: dict[Action, Message] = {}

    def send(self, stage: int, action: Action, message: Message) -> None:
        """Sends the input of that stage's `action`."""
        if stage == self._host.rank:
            leaves = [each if each is None else _as_leaf(each) for each in message.tensors]
            self._arrived[action] = Message(message.note, leaves, message.failed)
            return
        forms = [
            None if each is None else [Form.of(each), each.requires_grad]
            for each in message.tensors
        ]
        header = bytearray(json.dumps([action, message.note, forms, message.failed]).encode())
        self._host.send(torch.tensor(len(header), device="cpu"), stage)
        self._host.send(torch.frombuffer(header, dtype=torch.uint8), stage)
        for tensor in message.tensors:
            if tensor is not None:
                stored = tensor.detach().to(self._device.device).permute(Form.of(tensor).order)
                self._device.send(stored.contiguous(), stage)

    def receive(self, stage: int, action: Action) -> Message:
        """The input of this stage's `action`, which that stage sends."""
        while action not in self._arrived:
            length = torch.tensor(0, device="cpu")
            self._host.receive(length, stage)
            header = bytearray(int(length))
            self._host.receive(torch.frombuffer(header, dtype=torch.uint8), stage)
            purpose, note, forms, failed = json.loads(header)
            tensors = [form and self._receive_tensor(stage, *form) for form in forms]
            self._arrived[Action(*purpose)] = Message(note, tensors, failed)
        return self._arrived.pop(action)

    def _receive_tensor(self, stage: int, described: list[Any], trains: bool) -> Tensor:
        form = Form(*described)
        tensor = form.empty(self._device.device)
        self._device.receive(tensor.permute(form.order), stage)
        return tensor.requires_grad_(trains)


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)
