"""Tables that say how a model's layers divide among tensor-parallel ranks."""

from meshwright.policies.guesses import guess_policies
from meshwright.policies.lookup import find_policy, models_without_table, register_policy
from meshwright.policies.table import (
    GATE_AND_UP,
    KEYS,
    QKV,
    QKV_BY_HEAD,
    QUERIES,
    Layout,
    Policy,
    Region,
    mlp,
)

__all__ = [
    "GATE_AND_UP",
    "KEYS",
    "QKV",
    "QKV_BY_HEAD",
    "QUERIES",
    "Layout",
    "Policy",
    "Region",
    "find_policy",
    "guess_policies",
    "mlp",
    "models_without_table",
    "register_policy",
]
