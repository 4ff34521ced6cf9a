"""`from_pretrained`: transformers' own loading, run on placeholders for the tensors in the files.

Its renaming, merging of experts, casts and initialisation of what is missing are then recorded
like any other operation, and none of them is written a second time here.
"""

import os
from pathlib import Path
from typing import Any

from torch import Tensor

from meshwright import hf
from meshwright.loading.files import stored_tensors
from meshwright.loading.lazy import lazy_init
from meshwright.loading.recording import stand_for
from meshwright.loading.replay import unrecorded


def from_pretrained(
    model_class: Any, name_or_folder: str | os.PathLike[str], *args: Any, **kwargs: Any
) -> Any:
    """`model_class.from_pretrained(name_or_folder, ...)`, with parameters that are read later.

    With `output_loading_info=True` it also returns transformers' report, whose "missing_keys" are
    the weights that start from random values.
    """
    with hf.reading_weights_with(_placeholders, kwargs), lazy_init():
        return model_class.from_pretrained(name_or_folder, *args, **kwargs)


def _placeholders(path: Path) -> dict[str, Tensor]:
    with unrecorded():
        return {stored.name: stand_for(stored) for stored in stored_tensors(path)}
