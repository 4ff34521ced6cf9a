"""Joining a job, and arranging its ranks in a mesh."""

from meshwright.mesh.launching import current_world, launch
from meshwright.mesh.process_group_mesh import ProcessGroupMesh
from meshwright.mesh.shares import Box, Share, Split
from meshwright.mesh.world import World

__all__ = ["Box", "Share", "Split", "ProcessGroupMesh", "World", "current_world", "launch"]
