"""What it means for tensors to agree: with one plain process's, and with other ranks'."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright.comm import gather_json
from meshwright.mesh import ProcessGroupMesh, current_world


class MismatchError(AssertionError):
    """A layout computed something else than one plain process does."""


class Tolerance(NamedTuple):
    """An element may be off by the sum of these shares of two largest values."""

    of_tensor: float
    of_model: float


EXACT = Tolerance(1e-5, 1e-6)


def assert_same(
    ours: Mapping[str, Tensor],
    plain: Mapping[str, Tensor],
    tolerance: tuple[float, float] = EXACT,
    what: str = "value",
) -> None:
    """Two dicts of tensors have the same names and agree. The error names the first that differs,
    and the last, since a wrong gradient spoils those of all layers before it."""
    assert_same_names(ours, plain, what)
    of_tensor, of_model = tolerance
    largest = max(map(_largest, plain.values()), default=0.0)
    problems = {}
    for name, expected in plain.items():
        if ours[name].shape != expected.shape:
            problems[name] = f"has shape {tuple(ours[name].shape)}, not {tuple(expected.shape)}"
            continue
        limit = of_tensor * _largest(expected) + of_model * largest
        error = _largest(ours[name].double().cpu() - expected.double().cpu())
        if not error <= limit:
            problems[name] = f"is off by {error:.3g}, and may be by {limit:.3g}"
    if problems:
        first, *others = problems
        message = f"The {what} of {first} {problems[first]}."
        if others:
            message += f" In all {len(problems)} of {len(plain)} differ, the last {others[-1]}."
        raise MismatchError(message)


def assert_same_names(ours: Mapping[str, object], plain: Mapping[str, object], what: str) -> None:
    for name in (*plain, *ours):
        if name not in ours:
            raise MismatchError(f"The {what} of {name} is missing, though one process has it.")
        if name not in plain:
            raise MismatchError(f"There is a {what} of {name}, though one process has none.")


def assert_close(ours: float, plain: float, relative: float, what: str) -> None:
    if not abs(ours - plain) <= relative * abs(plain) + 1e-12:
        raise MismatchError(f"The {what} is {ours:.8g}, but {plain:.8g} in one process.")


def assert_identical_on_all_ranks(tensors: Iterable[Tensor]) -> None:
    assert_copies_identical({f"tensor {number}": each for number, each in enumerate(tensors)})


def assert_copies_identical(tensors: Mapping[str, Tensor]) -> None:
    """Ranks that give a tensor of the same name give the same bits. All of them raise if not."""
    host = ProcessGroupMesh(current_world().size).host_transport(0)
    own = {name: _fingerprint(each) for name, each in tensors.items()}
    first_seen: dict[str, tuple[int, str]] = {}
    for rank, fingerprints in enumerate(gather_json(host, own)):
        for name, fingerprint in fingerprints.items():
            first, expected = first_seen.setdefault(name, (rank, fingerprint))
            if fingerprint != expected:
                raise MismatchError(f"Ranks {first} and {rank} have different copies of {name}.")


def _largest(tensor: Tensor) -> float:
    return float(tensor.detach().abs().max()) if tensor.numel() else 0.0


def _fingerprint(tensor: Tensor) -> str:
    flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return hashlib.sha256(flat.view(torch.uint8).numpy().data).hexdigest()[:16]
