"""Lets transformers' `from_pretrained` take its tensors from another reader than its own."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import Tensor

from meshwright.errors import UnsupportedError

Reader = Callable[[Path], dict[str, Tensor]]

_PLACING = "device_map", "device_mesh", "distributed_config", "tp_plan", "tp_size"


@contextmanager
def reading_weights_with(read: Reader, options: Mapping[str, Any]) -> Iterator[None]:
    """Within this, `from_pretrained(**options)` opens each file of weights with `read`, works in
    the calling thread alone, and refuses a checkpoint that does not fit the model."""
    for name in _PLACING:
        if options.get(name) is not None:
            raise UnsupportedError(
                f"{name} would place the model, and initialize does that. Leave {name} out, and "
                "describe the layout in a Strategy."
            )
    from transformers import modeling_utils

    base = modeling_utils.PreTrainedModel
    load = staticmethod(partial(_load, base._load_pretrained_model, read))
    quantiser = partial(_no_quantiser, modeling_utils.get_hf_quantizer, options)
    # transformers looks into the first file itself where the configuration names no dtype.
    peek = partial(_peek, read)
    with (
        patch.object(base, "_load_pretrained_model", load),
        patch.multiple(modeling_utils, get_hf_quantizer=quantiser, load_state_dict=peek),
        patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
    ):
        yield


def _peek(read: Reader, file: str, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
    return read(Path(file))


def _no_quantiser(
    find: Callable[..., Any], options: Mapping[str, Any], config: Any, *args: Any, **kwargs: Any
) -> Any:
    configs = config, config.get_text_config(decoder=True)
    is_quantised = any(getattr(each, "quantization_config", None) for each in configs)
    if is_quantised or options.get("quantization_config") or options.get("gguf_file"):
        raise UnsupportedError(
            f"The model '{config.name_or_path}' is quantised, or is asked to be, and only plain "
            "floating-point weights can be sharded and trained. Use an unquantised checkpoint."
        )
    return find(config, *args, **kwargs)


def _load(
    load: Callable[..., Any],
    read: Reader,
    model: Any,
    state_dict: dict[str, Tensor] | None,
    checkpoint_files: list[str] | None,
    load_config: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if state_dict is not None or not checkpoint_files:
        return load(model, state_dict, checkpoint_files, load_config, *args, **kwargs)
    tensors = {name: each for file in checkpoint_files for name, each in read(Path(file)).items()}
    where = f"The checkpoint '{load_config.pretrained_model_name_or_path}'"
    for name, file in (load_config.sharded_metadata or {}).get("weight_map", {}).items():
        if name not in tensors:
            raise UnsupportedError(
                f"{where} lists {name} in its index, but {file} does not have it. Download or "
                "copy the model again."
            )
    report, offloaded = load(model, tensors, checkpoint_files, load_config, *args, **kwargs)
    _check(model, report, where, load_config.ignore_mismatched_sizes)
    return report, offloaded


def _check(model: Any, report: Any, where: str, ignore_mismatched_sizes: bool) -> None:
    kind = type(model).__name__
    if report.mismatched_keys and not ignore_mismatched_sizes:
        name, found, expected = min(report.mismatched_keys)
        raise UnsupportedError(
            f"{where} has {name} in the shape {list(found)}, where {kind} needs {list(expected)} "
            f"({len(report.mismatched_keys)} weights differ). Use the configuration that it was "
            "saved with, or pass ignore_mismatched_sizes=True to start these from random values."
        )
    if report.conversion_errors:
        raise UnsupportedError(
            f"{where} has parts of {min(report.conversion_errors)} that are missing or do not fit "
            "together. Download or copy the model again."
        )
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    if names and report.missing_keys.issuperset(names):
        raise UnsupportedError(
            f"{where} has none of the weights of {kind}, such as {names[0]}: it has "
            f"{min(report.unexpected_keys, default='no tensors')}. Use the model class that it "
            "was saved from, or rename its keys with key_mapping."
        )
