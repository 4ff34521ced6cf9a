"""Small values as JSON, and back with their types. Unlike a pickle, it can hold no code.

What JSON has no word for becomes an object with the key "$", which names its kind.
"""

import base64
import sys
from collections import Counter, OrderedDict
from typing import Any

_MAPPINGS: dict[str, Any] = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}


def encode(value: Any, where: str) -> Any:
    """A copy of `value` that `json` can write. `where` names it in an error."""
    # A value can be of their types only if they have been imported.
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(value, torch.Tensor):
        return _encode_tensor(value.detach().cpu())
    if numpy and isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufc":
        kind = "array" if isinstance(value, numpy.ndarray) else "number"
        return _with_bytes(kind, value.tobytes(), dtype=value.dtype.str, shape=list(value.shape))
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return _with_bytes("bytes", value)
    if isinstance(value, dict):
        kind = _kind_among(_MAPPINGS, value)
        items = [(key, encode(each, f"{where}[{key!r}]")) for key, each in value.items()]
        if kind == "dict" and all(isinstance(key, str) and key != "$" for key in value):
            return dict(items)
        return {"$": kind, "items": [[encode(key, where), each] for key, each in items]}
    if isinstance(value, list | tuple | set | frozenset):
        members = [encode(each, f"{where}[{place}]") for place, each in enumerate(value)]
        if isinstance(value, list):
            return members
        return {"$": _kind_among(_COLLECTIONS, value), "items": members}
    raise TypeError(
        f"{where} is a {type(value).__name__}, which could not be loaded again without running "
        "code. Use numbers, strings, bytes, tensors and arrays, in dicts, lists, tuples and sets."
    )


def decode(value: Any) -> Any:
    """Tensors come back on the CPU."""
    if isinstance(value, list):
        return [decode(each) for each in value]
    if not isinstance(value, dict):
        return value
    if "$" not in value:
        return {key: decode(each) for key, each in value.items()}
    kind = value["$"]
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(decode(value["items"])))
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](decode(value["items"]))
    if kind == "sparse":
        import torch

        indices, values = decode(value["items"])
        sparse = torch.sparse_coo_tensor(indices, values, value["shape"], check_invariants=True)
        return sparse.coalesce()
    data = bytearray(base64.b64decode(value["base64"]))
    if kind == "bytes":
        return bytes(data)
    if kind == "tensor":
        import torch

        dtype = dtype_named(value["dtype"])
        flat = torch.frombuffer(data, dtype=dtype).clone() if data else torch.empty(0, dtype=dtype)
        return flat.view(value["shape"])
    import numpy

    array = numpy.frombuffer(data, value["dtype"]).reshape(value["shape"])
    return array if kind == "array" else array[()]


def name_of_dtype(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> Any:
    import torch

    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"torch {torch.__version__} has no type {name!r}")
    return dtype


def _encode_tensor(tensor: Any) -> dict[str, Any]:
    import torch

    shape = list(tensor.shape)
    if tensor.layout is not torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        items = [_encode_tensor(sparse.indices()), _encode_tensor(sparse.values())]
        return {"$": "sparse", "shape": shape, "items": items}
    flat = tensor.resolve_conj().contiguous().as_strided((tensor.numel(),), (1,))
    data = flat.view(torch.uint8).numpy().tobytes()
    return _with_bytes("tensor", data, dtype=name_of_dtype(tensor.dtype), shape=shape)


def _with_bytes(kind: str, data: bytes, **facts: Any) -> dict[str, Any]:
    return {"$": kind, **facts, "base64": base64.b64encode(data).decode()}


def _kind_among(kinds: dict[str, Any], value: Any) -> str:
    return next(name for name, kind in kinds.items() if isinstance(value, kind))
