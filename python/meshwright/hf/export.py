"""Saves a sharded model as its own `save_pretrained` would, fetching one tensor at a time."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module

from meshwright.hf.disk_names import Group, groups_to_save
from meshwright.hf.publishing import publishing
from meshwright.hf.shards import Shards

Entries = Mapping[str, tuple[Sequence[int], torch.dtype]]


def export(
    model: Any,
    folder: Path,
    entries: Entries,
    fetch: Callable[[str], Tensor | None],
    writes: bool,
    max_shard_bytes: int = 50 * 10**9,
) -> None:
    """Every rank calls this. Files in `folder` that are not the model's stay.

    `entries` has the whole shape and the type of each name in the state dict. `fetch` is a
    collective that returns a whole tensor on the CPU of the rank that `writes`. All ranks fetch
    the same names in the same order, even if writing fails: the writer raises only after the last.
    """
    layouts = _layouts(model, entries)
    write: Callable[[Path, Iterator[Any]], None]
    if _saves_as_transformers_does(model):
        with _standing_in(model, layouts):
            groups = groups_to_save(model, layouts)
        names = [name for group in groups for name in group.names]
        write = partial(_stream, model, layouts, groups, max_shard_bytes)
    else:
        names = _names_needed(model, layouts)
        write = partial(_gather_and_save, model, layouts, names)
    tensors = (fetch(name) for name in names)  # an error in `fetch` ends it, too
    try:
        if writes:
            with publishing(Path(folder)) as staging:
                write(staging, tensors)
    except Exception:
        _fetch_the_rest(tensors)
        raise
    _fetch_the_rest(tensors)


def _fetch_the_rest(tensors: Iterator[Tensor | None]) -> None:
    for tensor in tensors:
        del tensor  # or it would stay while the next arrives


def _stream(
    model: Any,
    layouts: Mapping[str, Tensor],
    groups: Sequence[Group],
    max_shard_bytes: int,
    folder: Path,
    tensors: Iterator[Tensor],
) -> None:
    # transformers notes the saved type in the config, where it would differ from other ranks'.
    with _standing_in(model, layouts), patch.object(model, "config", copy(model.config)):
        model.save_pretrained(str(folder), state_dict={})  # all but the weights
    on_disk = {name: layout for group in groups for name, layout in group.on_disk.items()}
    shards = Shards(folder, on_disk, max_shard_bytes)

    def write(group: Group) -> None:
        fetched = [next(tensors) for _ in group.names]  # while the model has its own parameters
        with _standing_in(model, {name: layouts[name] for name in group.names}):
            converted = group.convert(model, fetched)
        for name, tensor in converted.items():
            shards.write(name, tensor)

    for group in groups:
        write(group)


def _gather_and_save(
    model: Any,
    layouts: Mapping[str, Tensor],
    names: Sequence[str],
    folder: Path,
    tensors: Iterator[Tensor],
) -> None:
    fetched = {layouts[name]: _like(layouts[name], next(tensors)) for name in names}
    with _standing_in(model, {name: fetched.get(each, each) for name, each in layouts.items()}):
        model.save_pretrained(str(folder))


def _saves_as_transformers_does(model: Any) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None or getattr(model, "_hf_peft_config_loaded", False):
        return False
    method = getattr(model.save_pretrained, "__func__", None)
    return method is modeling.PreTrainedModel.save_pretrained


def _names_needed(model: Any, layouts: Mapping[str, Tensor]) -> list[str]:
    """One name for each tensor that a `save_pretrained` of the model's own may read."""
    first_names = {layout: name for name, layout in reversed(list(layouts.items()))}
    needed = set(first_names)
    peft = sys.modules.get("peft")
    if peft is not None and isinstance(model, peft.PeftModel):
        # Whether peft saves the embeddings may depend on the network, and ranks must agree.
        select = partial(peft.get_peft_model_state_dict, model, save_embedding_layers=True)
        with _standing_in(model, layouts):
            states = [select(dict(layouts), adapter) for adapter in model.peft_config]
        selected = {each for state in states for each in state.values()}
        if selected <= needed:  # or it computes what it saves, from we know not what
            needed = selected
    return [name for name, each in layouts.items() if each in needed and first_names[each] == name]


def _layouts(model: nn.Module, entries: Entries) -> dict[str, Tensor]:
    """The whole state dict on the meta device, tied as the model is."""
    own: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    own.update(model.named_buffers(remove_duplicate=False))
    made: dict[object, Tensor] = {}
    for name, (shape, dtype) in entries.items():
        layout = torch.empty(tuple(shape), dtype=dtype, device="meta")
        made.setdefault(own.get(name, name), _like(own.get(name), layout))
    return {name: made[own.get(name, name)] for name in entries}


def _like(original: Tensor | None, tensor: Tensor) -> Tensor:
    if isinstance(original, nn.Parameter):
        return nn.Parameter(tensor, original.requires_grad)
    return tensor


def _standing_in(model: nn.Module, tensors: Mapping[str, Tensor]) -> AbstractContextManager[None]:
    return _reparametrize_module(model, dict(tensors))
