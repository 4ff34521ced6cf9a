"""Running a function on several ranks of one host, and comparing them with one process."""

from meshwright.processes import reserve_port
from meshwright.testing.agreement import MismatchError
from meshwright.testing.pool import RankPool, spawn
from meshwright.testing.verification import Verified, verify

__all__ = ["MismatchError", "RankPool", "Verified", "reserve_port", "spawn", "verify"]
