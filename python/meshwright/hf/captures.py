"""transformers collects router logits, attentions and hidden states by hooks, as layers run."""

import sys
from typing import Any


def captured_outputs() -> dict[str, list[Any]]:
    """By name, the lists that those hooks are now appending to."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    collected = (capturing and capturing._active_collector.get()) or {}
    return {name: each for name, each in collected.items() if isinstance(each, list)}
