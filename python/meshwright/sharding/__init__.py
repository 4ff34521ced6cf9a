"""The chunk engine: DDP, ZeRO, hybrid sharding and offloading as one mechanism."""

from meshwright.sharding.agenda import Agenda
from meshwright.sharding.gradients import Gradients
from meshwright.sharding.on_demand import as_plain
from meshwright.sharding.parameters import Parameters, Reader, check_parameters

__all__ = ["Agenda", "Gradients", "Parameters", "Reader", "as_plain", "check_parameters"]
