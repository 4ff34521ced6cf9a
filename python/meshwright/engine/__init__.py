"""The front door: `initialize` and the `Engine` that it returns."""

from meshwright.engine.engine import Engine
from meshwright.engine.held_layers import ShardConfig, get_policy
from meshwright.engine.initializing import initialize
from meshwright.engine.results import EvalResult, StepResult

__all__ = ["Engine", "EvalResult", "ShardConfig", "StepResult", "get_policy", "initialize"]
