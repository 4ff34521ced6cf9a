"""A model or an optimizer in one file, as plain PyTorch reads and writes it."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from meshwright.checkpoint import optimizers
from meshwright.checkpoint.manifest import CheckpointError, refuse
from meshwright.checkpoint.optimizers import OptimizerState
from meshwright.checkpoint.saving import merge_notes
from meshwright.checkpoint.together import together
from meshwright.checkpoint.values import decode, dtype_named, name_of_dtype
from meshwright.files import make_folders, sync
from meshwright.mesh import Grid
from meshwright.optim.hybrid import rule_of
from meshwright.sharding import Parameters

_SAFETENSORS = ".safetensors"


def write_file(path: Path, contents: Mapping[str, Any]) -> None:
    """Replaces the file atomically. The next save reuses what a killed one leaves."""
    path = path.resolve()
    make_folders(path.parent)
    draft = path.with_name(f".{path.name}.saving")
    try:
        with draft.open("wb") as file:
            if path.suffix.lower() == _SAFETENSORS:
                _write_safetensors(draft, contents)
            else:
                _write_torch(file, contents)
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync(path.parent)


def read_file(path: Path) -> dict[str, Any]:
    """Its tensors lie in the file's pages, which are read when they are used."""
    if not path.is_file():
        raise CheckpointError(
            f"{path} is not a file. For a checkpoint's folder use load_checkpoint, and for a "
            "transformers model's use mw.from_pretrained."
        )
    try:
        if path.suffix.lower() == _SAFETENSORS:
            from safetensors.torch import load_file

            return load_file(path)
        contents = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # safetensors, pickle and torch each raise types of their own
        raise CheckpointError(
            f"Cannot read {path} ({type(error).__name__}): it is damaged, or holds objects that "
            "could only be loaded by running code. Save a state dict with torch.save, or with "
            f"safetensors under a name that ends in {_SAFETENSORS}."
        ) from error
    if not isinstance(contents, dict):
        raise CheckpointError(f"{path} holds a {type(contents).__name__}, and not a state dict.")
    return contents


def gather_optimizer(optimizer: Optimizer, parameters: Parameters, grid: Grid) -> dict[str, Any]:
    """On the first rank, what `state_dict()` gives in one plain process. Every rank calls it."""
    shares, is_first = parameters.shares, grid.world.rank == 0
    runs = {each: run for each, run in parameters.runs().items() if run.numel()}
    own: dict[Tensor, dict[str, Tensor]] = {}

    def describe() -> dict[str, Any]:
        elementwise, small = optimizers.describe(optimizer, parameters, runs)
        own.update(elementwise)
        types = {
            shares[each].name: {key: name_of_dtype(value.dtype) for key, value in state.items()}
            for each, state in own.items()
        }
        return {"small": small, "types": types}

    found = merge_notes(together(grid.world_host, "Could not gather the optimizer", describe))
    members = [each for group in optimizer.param_groups for each in group["params"]]
    numbers = {parameter: number for number, parameter in enumerate(members)}
    types = {each: found["types"].get(shares[each].name, {}) for each in members}
    small = {each: found["small"].get(shares[each].name) for each in members}
    states = {numbers[each]: decode(state) for each, state in small.items() if state is not None}
    for key in sorted({key for each in types.values() for key in each}):
        wanted = {each: dtype_named(types[each][key]) for each in members if key in types[each]}
        held = {each: state[key] for each, state in own.items() if key in state}
        for parameter, whole in parameters.join(held, wanted, keep=is_first).items():
            states[numbers[parameter]][key] = whole
    groups = [
        group | {"params": [numbers[each] for each in group["params"]]}
        for group in optimizer.param_groups
    ]
    return {"state": states, "param_groups": groups}


def read_optimizer(
    path: Path, optimizer: Optimizer, parameters: Parameters, is_split: bool
) -> OptimizerState:
    """Such a file has no names, so its parameters are matched by their order, as torch does."""
    contents, groups = read_file(path), optimizers.named_groups(optimizer, parameters)
    if not {"state", "param_groups"} <= contents.keys():
        raise CheckpointError(f"{path} is not an optimizer's state dict. Is it a model's?")
    theirs = contents["param_groups"]
    sizes = [[len(group["params"]) for group in each] for each in (theirs, groups)]
    if sizes[0] != sizes[1]:
        refuse(path, [f"the groups have {sizes[0]} parameters there and {sizes[1]} here"])
    # Switches are left out, since older versions of torch have fewer.
    settings = [
        key for key, each in optimizer.defaults.items() if not isinstance(each, bool | None)
    ]
    kind, rule = type(optimizer).__name__, rule_of(optimizer)
    problems = [f"it lacks {kind}'s setting {key}" for key in settings if key not in theirs[0]]
    shapes = {share.name: share.shape for share in parameters.shares.values()}
    elementwise: dict[str, dict[str, Tensor]] = {}
    small: dict[str, dict[str, Any]] = {}
    for saved, group in zip(theirs, groups, strict=True):
        for number, name in zip(saved["params"], group["params"], strict=True):
            if not (state := contents["state"].get(number)):
                continue
            if rule in ("adam", "lamb") and not {"exp_avg", "exp_avg_sq"} <= state.keys():
                problems.append(f"{name} has the state {sorted(state)}, which is not {kind}'s")
            elementwise[name], small[name] = {}, {}
            for key, value in state.items():
                fits = optimizers.is_elementwise(key, value, shapes[name])
                (elementwise if fits else small)[name][key] = value
                if not fits and isinstance(value, Tensor) and value.dim() and (rule or is_split):
                    problems.append(
                        f"{key} of {name} is of shape {tuple(value.shape)} there and "
                        f"{tuple(shapes[name])} here"
                    )
    refuse(path, problems)
    return OptimizerState(theirs, elementwise, small)


def _write_safetensors(path: Path, contents: Mapping[str, Any]) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    tensors, seen = {}, set()
    for name, value in contents.items():
        if not isinstance(value, Tensor):
            raise CheckpointError(
                f"A {_SAFETENSORS} file holds only tensors, and {name} is a "
                f"{type(value).__name__}. Use a name with another ending, such as .pt."
            )
        # A tied parameter is written under each name, or a plain model would miss one.
        storage = value.untyped_storage().data_ptr()
        tensors[name] = (value.clone() if storage in seen else value).contiguous()
        seen.add(storage)
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)  # safetensors makes files that only their owner can read


def _write_torch(file: Any, contents: Mapping[str, Any]) -> None:
    try:
        torch.save(contents, file)
    except RuntimeError as error:
        # When the disk is full, closing the archive fails too, and hides the reason.
        raise error.__context__ or error from None
