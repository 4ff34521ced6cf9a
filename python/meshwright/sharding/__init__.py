"""The chunk engine: DDP, ZeRO and hybrid sharding as one mechanism."""

from meshwright.sharding.agenda import Agenda
from meshwright.sharding.gradients import Gradients
from meshwright.sharding.parameters import Parameters, Reader, check_parameters

__all__ = ["Agenda", "Gradients", "Parameters", "Reader", "check_parameters"]
