"""`PipelineStageManager`: this rank's place in a pipeline."""

from meshwright.mesh import ProcessGroupMesh
from meshwright.pipeline.schedules import stages_of_chunks
from meshwright.strategy import Schedule, Strategy


class PipelineStageManager:
    """The pipeline along `axis` of `mesh`. `schedule` and `pp_chunks` are `Strategy`'s.

    The model is cut into *chunks*: runs of layers, numbered in the order in which they run.
    """

    def __init__(
        self,
        mesh: ProcessGroupMesh,
        axis: int,
        schedule: Schedule = "1f1b",
        pp_chunks: int | None = None,
    ) -> None:
        self.mesh, self.axis, self.schedule = mesh, axis, schedule
        self.stage, self.num_stages = mesh.coordinate(axis), mesh.size(axis)
        self.ranks = mesh.ranks_along_axis(axis)
        strategy = Strategy(pp=self.num_stages, schedule=schedule, pp_chunks=pp_chunks)
        self.stage_of = stages_of_chunks(schedule, self.num_stages, strategy.chunks_per_stage)
        self.chunks = [chunk for chunk, stage in enumerate(self.stage_of) if stage == self.stage]

    def is_first_stage(self) -> bool:
        """Whether the model starts here."""
        return self.stage == self.stage_of[0]

    def is_last_stage(self) -> bool:
        """Whether the model ends here. Under the zero-bubble schedule, it ends where it starts."""
        return self.stage == self.stage_of[-1]

    def get_prev_rank(self) -> int:
        """The world rank of the stage before this one, around the ring."""
        return self.ranks[self.stage - 1]

    def get_next_rank(self) -> int:
        return self.ranks[(self.stage + 1) % self.num_stages]
