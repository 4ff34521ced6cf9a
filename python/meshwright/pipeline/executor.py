"""Runs any schedule's actions on this stage."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge
from torch.utils._pytree import tree_map_only

from meshwright.comm import gather_json
from meshwright.errors import CommunicationError, UnsupportedError
from meshwright.ops.gradients import postponing
from meshwright.ops.randomness import derive_seed, draw_seed
from meshwright.pipeline.cuts import Cut
from meshwright.pipeline.post import Message, Post
from meshwright.pipeline.replay import Replay, Tape
from meshwright.pipeline.routes import Router
from meshwright.pipeline.schedules import Action, make_schedule
from meshwright.pipeline.stages import PipelineStageManager
from meshwright.pipeline.trace import Output

Batch = Mapping[str, Any]


class Runner(Protocol):
    def outputs(self, batch: Batch) -> Any:
        """Calls the model, and does nothing else."""

    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Calls the model, and gives the mean loss and its weight."""


class Learner(Protocol):
    def seed(self, loss: Node | None, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        """The gradient of a loss with this weight, and the factor for `collecting`."""

    def collecting(
        self, factor: Tensor | None, *, last: bool, partial: bool = False
    ) -> AbstractContextManager[None]:
        """In which backward runs. A `partial` one leaves weight gradients to a later one."""


@dataclass
class _Pass:
    """What a forward leaves for its backward, and that for its weight gradients."""

    inputs: list[Tensor]
    outputs: list[GradientEdge | None]  # not the tensors, which can go once they are sent
    weight: Tensor | None = None  # of the loss, which is the last chunk's one output
    factor: Tensor | None = None
    products: list[Callable[[], None]] = field(default_factory=list)


class Pipeline:
    """`meet` lets this stage's data-parallel ranks finish what they ask of each other."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        cut: Cut,
        stages: PipelineStageManager,
        runner: Runner,
        meet: Callable[[], None],
    ) -> None:
        self.timeline: list[tuple[Action, float, float]] = []
        self._stages, self._runner, self._meet = stages, runner, meet
        mesh = stages.mesh
        self._device, self._everyone = mesh.device, mesh.host_transport(range(len(mesh.shape)))
        self._post = Post(mesh.transport(stages.axis), mesh.host_transport(stages.axis))
        self._router = Router(model, blocks, cut, stages.stage_of, self._device)
        self._passes: dict[tuple[int, int], _Pass] = {}
        self._guard = _Guard()
        model.register_forward_pre_hook(self._guard)
        for (name, parameter), holders in zip(model.named_parameters(), cut.holders, strict=True):
            if stages.stage not in holders and parameter.requires_grad:
                node = get_gradient_edge(parameter).node
                node.register_prehook(partial(_refuse_gradient, name))
                self._guard.nodes.append(node)

    def run(
        self, batches: Sequence[Batch], count: int, learner: Learner | None
    ) -> list[tuple[Tensor, Tensor]]:
        """On the stage where the model ends, each micro-batch's loss and weight. All pipelines
        follow the schedule for `count` micro-batches, so that their ranks stay in step.

        If one stage raises, its pipeline plays the schedule out without computing. All ranks raise.
        """
        stages, seed = self._stages, draw_seed()
        losses: list[tuple[Tensor, Tensor]] = []
        shape = stages.num_stages, count, len(stages.chunks), learner is not None
        actions = make_schedule(stages.schedule, *shape).actions[stages.stage]
        failure: Exception | None = None
        abandoned, self.timeline = False, []
        for action in actions:
            if action.microbatch < len(batches):
                message = self._receive(action)
                abandoned |= message.failed
                start, reply = time.perf_counter(), Message(failed=True)
                try:
                    if not abandoned and action.kind == "forward":
                        reply = self._forward(action, batches, message, seed, losses)
                    elif not abandoned and learner is not None:
                        reply = self._backward(action, message, learner, action is actions[-1])
                except CommunicationError:
                    raise
                except Exception as error:
                    failure, abandoned = error, True
                self._send(action, reply)
                self.timeline.append((action, start, time.perf_counter()))
                del message, reply
            self._meet()
        self._passes.clear()
        self._raise_together(failure)
        return losses

    def _forward(
        self,
        action: Action,
        batches: Sequence[Batch],
        message: Message,
        seed: int,
        losses: list[tuple[Tensor, Tensor]],
    ) -> Message:
        batch, (leaves, keys) = batches[action.microbatch], message.note or ([], [])
        inputs = [each for each in message.tensors if each is not None]
        tape = Tape(leaves, {Output(*key): each for key, each in zip(keys, inputs, strict=True)})
        with self._guard:
            route = self._router.route(batch, lambda: self._runner.outputs(_copy_of(batch)))
            seed = derive_seed(seed, action.microbatch)
            replay = Replay(route, action.chunk, tape, seed, self._device)
            ending = replay.run(lambda: self._runner.loss(_copy_of(batch)))
        outputs, weight = list(replay.tape.tensors.values()), None
        if ending is not None:
            outputs, weight = [ending[0]], ending[1]
            losses.append((ending[0].detach(), weight))
        if torch.is_grad_enabled():
            edges = [get_gradient_edge(each) if each.requires_grad else None for each in outputs]
            self._passes[action.chunk, action.microbatch] = _Pass(inputs, edges, weight)
        return Message([replay.tape.leaves, list(replay.tape.tensors)], [*outputs])

    def _backward(self, action: Action, message: Message, learner: Learner, last: bool) -> Message:
        """Messages have the factor of the micro-batch's gradients, and then those of the tape."""
        kept = self._passes.pop((action.chunk, action.microbatch))
        if action.kind == "weights":
            with learner.collecting(kept.factor, last=last), torch.no_grad():
                while kept.products:
                    kept.products.pop(0)()
            return Message()
        if kept.weight is None:
            factor, *gradients = message.tensors
        else:
            (loss,) = kept.outputs
            seed, factor = learner.seed(loss.node if loss else None, kept.weight)
            gradients = [seed]
        pairs = zip(kept.outputs, gradients, strict=True)
        roots = [(edge, each) for edge, each in pairs if edge is not None and each is not None]
        splits = self._stages.schedule == "zero-bubble"
        with (
            learner.collecting(factor, last=last, partial=splits),
            postponing(kept.products) if splits else nullcontext(),
        ):
            if roots:
                edges, seeds = zip(*roots, strict=True)
                torch.autograd.backward(edges, seeds)
        if splits:
            self._passes[action.chunk, action.microbatch] = _Pass(
                [], [], None, factor, kept.products
            )
        return Message(tensors=[factor, *(each.grad for each in kept.inputs)])

    def _neighbour(self, action: Action, ahead: bool) -> int | None:
        """The chunk that gets this action's result, or that gives it its input."""
        chunk = action.chunk + (1 if ahead == (action.kind == "forward") else -1)
        exists = action.kind != "weights" and 0 <= chunk < len(self._stages.stage_of)
        return chunk if exists else None

    def _receive(self, action: Action) -> Message:
        chunk = self._neighbour(action, ahead=False)
        if chunk is None:
            return Message()
        return self._post.receive(self._stages.stage_of[chunk], action)

    def _send(self, action: Action, message: Message) -> None:
        if (chunk := self._neighbour(action, ahead=True)) is not None:
            self._post.send(self._stages.stage_of[chunk], action._replace(chunk=chunk), message)

    def _raise_together(self, failure: Exception | None) -> None:
        report = failure and [
            isinstance(failure, UnsupportedError),
            f"{type(failure).__name__}: {failure}",
        ]
        reports = gather_json(self._everyone, report)
        if any(reports):
            self._router.forget()  # the model or its config may have been changed
        if failure is not None:
            raise failure
        for rank, (refused, text) in ((at, each) for at, each in enumerate(reports) if each):
            raise (UnsupportedError if refused else RuntimeError)(f"Rank {rank} raised {text}")


class _Guard:
    """A hook that keeps the model from being called but through the pipeline."""

    def __init__(self) -> None:
        self._open = False
        self.nodes: list[Node] = []  # or autograd would drop them and their hooks

    def __enter__(self) -> None:
        self._open = True

    def __exit__(self, *_: object) -> None:
        self._open = False

    def __call__(self, *_: object) -> None:
        if not self._open:
            raise UnsupportedError(
                "Under pp a rank has only some layers, so the model cannot be called. Use "
                "train_step or eval_step, with return_outputs=True for the outputs."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return _Guard, ()


def _copy_of(batch: Batch) -> Batch:
    """A model may change its inputs in place, and here it runs on them more than once."""
    return tree_map_only(Tensor, Tensor.clone, batch)


def _refuse_gradient(name: str, *_: object) -> None:
    raise UnsupportedError(
        f"The loss reads {name}, which another stage of the pipeline holds. A criterion can use "
        "the model's outputs, but not its parameters or what hooks collect. For a penalty on "
        "weights, use weight decay."
    )
