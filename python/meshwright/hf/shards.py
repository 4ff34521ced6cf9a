"""Writes safetensors files a tensor at a time. The library takes a file's tensors all at once."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from meshwright.hf.publishing import INDEX


class Shards:
    """Writes the headers and the index for `layouts`, meta tensors, and leaves room for values."""

    def __init__(self, folder: Path, layouts: Mapping[str, Tensor], max_bytes: int) -> None:
        self._places: dict[str, tuple[Path, int]] = {}
        shards = _divide(layouts, max_bytes)
        for number, shard in enumerate(shards, 1):
            suffix = f"-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
            self._write_header(folder / f"model{suffix}.safetensors", shard)
        if len(shards) > 1:
            totals = {
                "total_parameters": sum(each.numel() for each in layouts.values()),
                "total_size": sum(each.nbytes for each in layouts.values()),
            }
            files = {name: path.name for name, (path, _) in self._places.items()}
            index = json.dumps({"metadata": totals, "weight_map": files}, indent=2, sort_keys=True)
            (folder / INDEX).write_text(index + "\n", encoding="utf-8")

    def write(self, name: str, tensor: Tensor) -> None:
        path, offset = self._places[name]
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)

    def _write_header(self, path: Path, layouts: Mapping[str, Tensor]) -> None:
        from transformers.modeling_utils import str_to_torch_dtype

        codes = {dtype: code for code, dtype in str_to_torch_dtype.items()}
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        end = 0
        # The widest types come first, and the header is padded, so that every tensor is aligned.
        for name, layout in sorted(layouts.items(), key=lambda pair: -pair[1].itemsize):
            start, end = end, end + layout.nbytes
            facts = {"dtype": codes[layout.dtype], "shape": list(layout.shape)}
            header[name] = facts | {"data_offsets": [start, end]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        values = path.write_bytes(len(text).to_bytes(8, "little") + text)
        self._places |= {name: (path, values + header[name]["data_offsets"][0]) for name in layouts}


def _divide(layouts: Mapping[str, Tensor], max_bytes: int) -> list[dict[str, Tensor]]:
    shards: list[dict[str, Tensor]] = [{}]
    used = 0
    for name, layout in layouts.items():
        if used and used + layout.nbytes > max_bytes:
            shards.append({})
            used = 0
        shards[-1][name] = layout
        used += layout.nbytes
    return shards
