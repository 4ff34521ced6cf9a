"""Pipeline parallelism for stock models. replay.py explains the mechanism."""

from meshwright.pipeline.cuts import Cut, check_model, cut_model
from meshwright.pipeline.executor import Learner, Pipeline, Runner
from meshwright.pipeline.schedules import Action, Schedule, make_schedule
from meshwright.pipeline.simulator import DeadlockError, Simulation, simulate
from meshwright.pipeline.stages import PipelineStageManager
from meshwright.pipeline.units import saved_buffers

__all__ = [
    "Action",
    "Cut",
    "DeadlockError",
    "Learner",
    "Pipeline",
    "PipelineStageManager",
    "Runner",
    "Schedule",
    "Simulation",
    "check_model",
    "cut_model",
    "make_schedule",
    "saved_buffers",
    "simulate",
]
