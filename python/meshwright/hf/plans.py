"""What transformers knows of dividing its models: their families, vocabularies and own plans."""

import re
import sys
from collections import defaultdict
from contextlib import suppress
from typing import Any, Literal

from torch import nn

from meshwright.hf.models import pretrained_models

Style = Literal["column", "row", "gathered", "whole", "unknown"]

_STYLES: dict[str, Style] = {
    **dict.fromkeys(("colwise", "unit_colwise"), "column"),
    **dict.fromkeys(("rowwise", "unit_rowwise"), "row"),
    # Each of these has a whole input and a whole result.
    **dict.fromkeys(("colwise_gather_output", "rowwise_split_input"), "gathered"),
    **dict.fromkeys(("colwise_rep", "rowwise_rep"), "gathered"),
    # These only mend gradients, which here need no mending.
    **dict.fromkeys(("replicated_with_grad_allreduce", "mla_kv_a_proj"), "whole"),
    **dict.fromkeys(("replicate", "local_params"), "whole"),
}


def family(module: nn.Module) -> str | None:
    """The `model_type` of a transformers model."""
    modeling = sys.modules.get("transformers.modeling_utils")
    is_model = modeling is not None and isinstance(module, modeling.PreTrainedModel)
    return getattr(module.config, "model_type", "") if is_model else None


def is_remote(module: nn.Module) -> bool:
    """Whether its code came with a checkpoint, and so may differ from its family's."""
    return type(module).__module__.startswith("transformers_modules.")


def is_stock(module: nn.Module, model: nn.Module) -> bool:
    """Whether `module` is of a class that `model` could have made for itself."""
    origin = type(module).__module__
    is_own = is_remote(module) and is_remote(model)
    return is_own or origin.startswith(("transformers.", "torch.nn."))


def vocabulary_layers(model: Any) -> tuple[str, ...]:
    """The paths of a transformers model's token embedding and head, where it has them."""
    layers = [model.get_output_embeddings()]
    with suppress(NotImplementedError, AttributeError):
        layers.append(model.get_input_embeddings())
    return tuple(
        path
        for path, module in model.named_modules()
        if module in layers and isinstance(module, nn.Embedding | nn.Linear)
    )


def planned_styles(model: nn.Module) -> dict[str, dict[str, Style]]:
    """For the path of each module, what transformers' plan says of its layers and parameters."""
    paths = {module: path for path, module in model.named_modules()}
    styles: dict[str, dict[str, Style]] = defaultdict(dict)
    for each in pretrained_models(model):
        plan = each._tp_plan or {}
        for name, _ in (*each.named_modules(), *each.named_parameters()):
            if style := plan.get(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)):
                parent, _, child = f"{paths[each]}.{name}".removeprefix(".").rpartition(".")
                styles[parent][child] = _STYLES.get(style, "unknown")
    return styles
