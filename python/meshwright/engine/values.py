"""Where the parameters' values come from: the first rank's, or what a lazy model was to have."""

from collections.abc import Mapping

from torch import Tensor, nn

from meshwright import loading
from meshwright.engine.checks import gather_or_refuse
from meshwright.errors import UnsupportedError
from meshwright.mesh import Box, Grid
from meshwright.sharding import Reader


def first_ranks_values(values: Mapping[Tensor, Tensor], grid: Grid) -> Reader:
    def read(parameter: Tensor, boxes: list[Box]) -> list[Tensor]:
        whole = values[parameter].detach()
        if grid.world.size > 1:
            is_first = grid.world.rank == 0
            whole = (
                whole.to(grid.device)
                if is_first
                else whole.new_empty(whole.shape, device=grid.device)
            )
            whole = whole.contiguous()
            grid.world.broadcast(whole, 0)
        return [whole[box] for box in boxes]

    return read


def initial_values(model: nn.Module, grid: Grid) -> Reader:
    """Each rank reads its own boxes of a lazy parameter, with the first rank's seeds."""
    sources: dict[Tensor, loading.Source] = {}

    def find_seeds() -> list[list[int] | None]:
        found = {each: loading.source_of(each) for each in model.parameters()}
        sources.update({each: source for each, source in found.items() if source})
        return [source.seeds if source else None for source in found.values()]

    first, *_ = gather_or_refuse(grid.world_host, find_seeds)
    for parameter, seeds in zip(model.parameters(), first, strict=True):
        if parameter in sources:
            sources[parameter] = sources[parameter].with_seeds(seeds or ())
    prints = {
        name: sources[each].fingerprint
        for name, each in model.named_parameters()
        if each in sources
    }
    first, *others = gather_or_refuse(grid.world_host, lambda: prints)
    for rank, other in enumerate(others, 1):
        if differing := sorted(
            name for name in first | other if first.get(name) != other.get(name)
        ):
            raise UnsupportedError(
                f"Ranks 0 and {rank} would read different values for the lazy parameter "
                f"{differing[0]}. Build or load the model in the same way on every rank."
            )
    ordinary = first_ranks_values({each: each for each in model.parameters()}, grid)
    return lambda each, boxes: (
        sources[each].read(boxes) if each in sources else ordinary(each, boxes)
    )


def whole_initial_values(model: nn.Module, grid: Grid) -> dict[Tensor, Tensor]:
    """A copy of each on the CPU, for a model that has not been laid out yet."""
    read = initial_values(model, grid)
    boxes = {each: tuple(slice(0, size) for size in each.shape) for each in model.parameters()}
    return {each: read(each, [box])[0].to("cpu", copy=True) for each, box in boxes.items()}
