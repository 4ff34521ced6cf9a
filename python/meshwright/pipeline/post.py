"""Messages between stages: a header in JSON from host to host, then tensors from device to device.

A host that reads a header knows the shapes that follow, so any micro-batch may have any. Sending
never waits. Messages from one stage arrive in order, and those that come early are kept.
"""

import json
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from meshwright.comm import Transport
from meshwright.pipeline.schedules import Action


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
        forms = [None if each is None else _form_of(each) for each in message.tensors]
        header = bytearray(json.dumps([action, message.note, forms, message.failed]).encode())
        self._host.send(torch.tensor(len(header), device="cpu"), stage)
        self._host.send(torch.frombuffer(header, dtype=torch.uint8), stage)
        for tensor in message.tensors:
            if tensor is not None:
                stored = tensor.detach().to(self._device.device).permute(_order_of(tensor))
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

    def _receive_tensor(
        self, stage: int, dtype: str, shape: list[int], order: list[int], trains: bool
    ) -> Tensor:
        settings: dict[str, Any] = {"dtype": getattr(torch, dtype), "device": self._device.device}
        tensor = torch.empty_permuted(shape, order, **settings)
        self._device.receive(tensor.permute(order), stage)
        return tensor.requires_grad_(trains)


def _form_of(tensor: Tensor) -> list[object]:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return [dtype, tensor.shape, _order_of(tensor), tensor.requires_grad]


def _order_of(tensor: Tensor) -> list[int]:
    """Its dims as they lie in memory, on which the model's later views may rely."""
    dims = list(range(tensor.dim()))
    return dims if 0 in tensor.stride() else sorted(dims, key=tensor.stride, reverse=True)


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)
