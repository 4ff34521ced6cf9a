"""Finds the class and the config of any transformers model by name, without reading its weights."""

from typing import Any

import transformers

from meshwright.errors import UnsupportedError
from meshwright.train.pretrained import read_config

# For a config that names no class of transformers, the first of these that knows it decides.
_FALLBACKS = (
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING",
    "MODEL_FOR_MASKED_LM_MAPPING",
    "MODEL_FOR_CAUSAL_LM_MAPPING",
    "MODEL_MAPPING",
)
_WHAT_WORKS = (
    "Give a model that transformers ships: its name on the Hugging Face hub, or a folder with its "
    "config.json. Check any other with meshwright.testing.verify."
)


def load_architecture(name: str) -> tuple[type[Any], Any]:
    """The class that the model was saved from, and its config."""
    config = read_config(name, _WHAT_WORKS)
    for architecture in config.architectures or ():
        model_class: Any = getattr(transformers, architecture, None)
        if getattr(model_class, "config_class", None) is type(config):
            return model_class, config
    for fallback in _FALLBACKS:
        if type(config) in (mapping := getattr(transformers, fallback)):
            found = mapping[type(config)]
            return found[0] if isinstance(found, tuple) else found, config
    raise UnsupportedError(
        f"The model '{name}' has a {type(config).__name__}, for which transformers has no model "
        f"class. {_WHAT_WORKS}"
    )
