"""Chooses a model's policy, and plans its division."""

import warnings

from torch import nn

from meshwright import policies
from meshwright.comm import Transport
from meshwright.errors import UnsupportedError
from meshwright.tensor_parallel.confirmation import confirm_guesses
from meshwright.tensor_parallel.regions import Plan, divide


def plan(model: nn.Module, group: Transport) -> Plan:
    """All ranks of `group` call this. It changes nothing, and reads no parameter's values."""
    policy, doubts = policies.find_policy(model), []
    has_table = bool(policy.regions or policy.vocabulary)
    for part in policies.models_without_table(model):
        confirmed, failures = confirm_guesses(part, group)
        policy += confirmed.fitted(part.stock_modules, part.path)
        doubts += failures
    result = divide(model, policy, group)
    obstacles = result.obstacles + doubts
    if not (result.regions or (has_table and result.splits and not policy.regions)):
        reason = obstacles[0] if obstacles else "no policy names any of its layers"
        raise UnsupportedError(
            f"tp={group.size} finds nothing to divide in the blocks of {type(model).__name__}: "
            f"{reason}. Give it a table with mw.register_policy, or use pp or zero with tp=1."
        )
    if obstacles and group.rank == 0:
        warnings.warn(
            f"tp={group.size} leaves some layers whole on every rank, which is exact but saves "
            f"nothing there: {obstacles[0]}.",
            stacklevel=2,
        )
    return result
