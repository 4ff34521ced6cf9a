"""Proposes policies for a transformers model that has no table. None is used unchecked.

They come from transformers' own plan, and then from the names that other families use. Each covers
one region in one class of module, so that it fits the model's shrunken twin as it fits the model.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from meshwright.hf import plans
from meshwright.policies import families
from meshwright.policies.table import (
    GATE_AND_UP,
    KEYS,
    QKV,
    QKV_BY_HEAD,
    QUERIES,
    Layout,
    Policy,
    Proportion,
    Region,
    member,
    mlp,
)

_HEAD_SIZES = "v_head_dim", "head_dim", "head_size", "attention_head_size", "dim_head"
_ATTRIBUTES: dict[str, Proportion] = {
    **dict.fromkeys(("num_heads", "num_attention_heads", "n_heads", "n_head"), "heads"),
    **dict.fromkeys(("embed_dim", "all_head_size", "split_size"), "heads"),
    **dict.fromkeys(("num_key_value_heads", "num_kv_heads"), "kv_heads"),
    "num_key_value_groups": "heads/kv_heads",
}


def guess_policies(model: nn.Module, modules: Mapping[str, nn.Module]) -> list[Policy]:
    """Those that fit some of these `modules` of `model`, the most promising first."""
    styles, vocabulary = plans.planned_styles(model), plans.vocabulary_layers(model)
    for path in vocabulary:  # the plan would gather the logits, which the fused loss never needs
        parent, _, name = path.rpartition(".")
        styles.get(parent, {}).pop(name, None)
    regions: list[Region] = []
    for propose in (_planned, _named, _gathered):
        seen = set()
        for path, module in modules.items():
            own = styles.get(path, {})
            shape = type(module), *own.items(), *dict(module.named_children())
            if shape not in seen:
                seen.add(shape)
                regions += [
                    replace(region, when=partial(_is_of, type(module)))
                    for region in propose(module, own)
                    if region.fitted(path, module)
                ]
    # Where a region mixes its heads or features, its layers can still be divided one by one.
    regions += [
        Region(at="*", when=region.when, gathered=(name,))
        for region in regions
        for name in (*region.columns, *region.rows)
    ]
    return [*(Policy(regions=(region,)) for region in regions), Policy(vocabulary=vocabulary)]


def _is_of(kind: type[nn.Module], module: nn.Module) -> bool:
    return type(module) is kind


def _planned(module: nn.Module, styles: Mapping[str, plans.Style]) -> Iterator[Region]:
    layers = {name: style for name, style in styles.items() if name in module._modules}
    columns = [name for name, style in layers.items() if style == "column"]
    rows = [name for name, style in layers.items() if style == "row"]
    if not columns or len(rows) != 1 or set(styles.values()) & {"unknown", "gathered"}:
        return
    if _head_size(module) is None:
        yield mlp("*", *columns, *rows)
    else:
        layouts = {name: KEYS if name in ("k_proj", "v_proj") else QUERIES for name in columns}
        by_head = [name for name in styles.keys() - layers.keys() if styles[name] == "column"]
        yield _attention(layouts, rows[0], *sorted(by_head))


def _gathered(module: nn.Module, styles: Mapping[str, plans.Style]) -> Iterator[Region]:
    for name, style in styles.items():
        if style == "gathered":
            yield Region(at="*", gathered=(name,))


def _named(module: nn.Module, styles: Mapping[str, plans.Style]) -> Iterator[Region]:
    return iter(_COMMON_REGIONS)


def _head_size(module: nn.Module) -> int | None:
    sizes = (getattr(module, name, None) for name in _HEAD_SIZES)
    return next((size for size in sizes if isinstance(size, int)), None)


def _attention(columns: Mapping[str, Layout], row: str, *by_head: str) -> Region:
    """Counts heads by the row's width, since in some families their number varies by layer."""

    def heads(module: Any) -> int:
        return int(member(module, row).weight.shape[1]) // (_head_size(module) or 1)

    return Region(
        at="*",
        heads=heads,
        kv_heads=lambda module: heads(module) // getattr(module, "num_key_value_groups", 1),
        columns=columns,
        rows=(row,),
        parameters=dict.fromkeys(("sinks", *by_head), (0, QUERIES)),
        attributes=_ATTRIBUTES,
    )


def _experts(up: str, up_dim: int, layout: Layout) -> Region:
    """Weights are [experts, out, in], or with `up_dim` 2 [experts, in, out]."""
    return Region(at="*", parameters={up: (up_dim, layout), "down_proj": (3 - up_dim, QUERIES)})


_INTERLEAVED_EXPERTS = _experts("gate_up_proj", 2, QUERIES)
_COMMON_REGIONS = (
    *(_attention(families.ATTENTION.columns, row) for row in ("o_proj", "out_proj", "dense", "Wo")),
    _attention({"qkv_proj": QKV}, "o_proj"),
    _attention({"query_key_value": QKV_BY_HEAD}, "dense"),
    _attention({"c_attn": QKV_BY_HEAD}, "c_proj"),
    replace(
        families.BERT.regions[0],
        attributes={f"self.{name}": proportion for name, proportion in _ATTRIBUTES.items()},
    ),
    *(
        replace(region, at="*")
        for table in (families.BERT, families.T5, families.GPT2, families.DEEPSEEK)
        for region in table.regions
    ),
    replace(families.PACKED_MLP, at="*"),
    mlp("*", "fc1", "fc2"),
    mlp("*", "lin1", "lin2"),
    Region(at="*", columns={"Wi": GATE_AND_UP}, rows=("Wo",)),
    mlp("*", "w1", "w3", "w2"),
    mlp("*", "dense_h_to_4h", "dense_4h_to_h"),
    Region(at="*", columns={"input_linear": GATE_AND_UP}, rows=("output_linear",)),
    _experts("up_proj", 1, QUERIES),
    replace(
        _INTERLEAVED_EXPERTS,
        parameters={"gate_up_proj_bias": (1, QUERIES), **_INTERLEAVED_EXPERTS.parameters},
        biases=("down_proj_bias",),
    ),
    _experts("gate_up_proj", 2, GATE_AND_UP),
)
