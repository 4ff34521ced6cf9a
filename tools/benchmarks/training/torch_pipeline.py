"""The peer for pipelines: torch.distributed.pipelining, on stages that are cut by hand."""

import copy
import timeit
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleZBVZeroBubble
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from transformers import PreTrainedModel

from meshwright.errors import UnsupportedError
from tools.benchmarks.training.workload import ADAMW, CLIP_GRAD_NORM, Batch, TrainStep, Workload

# What each family calls its embeddings, its layers and its last norm.
_NAMES = {"gpt2": (("wte", "wpe"), "h", "ln_f"), "llama": (("embed_tokens",), "layers", "norm")}


class _Zero(nn.Module):
    def forward(self, positions: Tensor) -> Tensor:
        return torch.zeros((), device=positions.device)


class _Chunk(nn.Module):
    """The model without the modules that other chunks run, as torch's tutorial makes it."""

    def __init__(
        self, model: PreTrainedModel, layers: slice, first: bool, last: bool, workload: Workload
    ) -> None:
        super().__init__()
        embeddings, layers_name, norm = _NAMES[model.config.model_type]
        self.body = copy.copy(model.base_model)
        self.body._modules = modules = dict(self.body._modules)
        modules[layers_name] = modules[layers_name][layers]
        if not first:
            modules.update(dict.fromkeys(embeddings, _Zero()))
        if not last:
            modules[norm] = nn.Identity()
        self.head = model.get_output_embeddings() if last else nn.Identity()
        self._last = last
        self._input, self._autocast = "input_ids" if first else "inputs_embeds", workload.autocast

    def forward(self, inputs: Tensor) -> Tensor:
        with self._autocast():
            output = self.head(self.body(**{self._input: inputs}).last_hidden_state)
        # The zero-bubble schedule detaches outputs in place, which a view such as GPT-2's refuses.
        return output.clone() if output._is_view() and not self._last else output


def torch_pipeline(workload: Workload, *, zero_bubble: bool) -> TrainStep:
    device, rank, ranks = workload.join(), dist.get_rank(), workload.ranks
    model = workload.load_model().to(device)
    if model.config.model_type not in _NAMES:
        raise UnsupportedError(f"Stages are cut by hand for {' and '.join(_NAMES)} models only.")
    vocabulary, loss_function = model.config.vocab_size, model.loss_function

    def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
        # The schedule's own scaling would divide a weight that two chunks share twice.
        return loss_function(logits, labels, vocabulary) / microbatches

    rank_of = [*range(ranks), *reversed(range(ranks))] if zero_bubble else list(range(ranks))
    count = len(rank_of)
    chunks = {
        number: _Chunk(model, layers, number == 0, number == count - 1, workload)
        for number, layers in enumerate(_balanced_cuts(model, count, workload))
        if rank_of[number] == rank
    }
    stages = [PipelineStage(chunk, number, count, device) for number, chunk in chunks.items()]
    microbatches = workload.ranks * workload.rows_per_rank // workload.micro_rows
    if zero_bubble:
        schedule = ScheduleZBVZeroBubble(stages, microbatches, loss_of, scale_grads=False)
    else:
        schedule = Schedule1F1B(stages[0], microbatches, loss_of, scale_grads=False)

    parameters = list(nn.ModuleList(chunks.values()).parameters())
    optimizer = torch.optim.AdamW(parameters, fused=True, **ADAMW)
    # Where two ranks hold the tied embedding, they sum its gradient, and the first counts it.
    ends = sorted({rank_of[0], rank_of[-1]})
    tied, pair = None, dist.new_group(ends)
    if model.config.tie_word_embeddings and len(ends) == 2 and rank in ends:
        tied = model.get_input_embeddings().weight
    counted = [each for each in parameters if each is not tied or rank == 0]

    def step(batch: Batch) -> float | None:
        losses: list[Tensor] = []
        inputs = [batch["input_ids"]] if 0 in chunks else []
        targets = {"target": batch["labels"], "losses": losses} if count - 1 in chunks else {}
        schedule.step(*inputs, **targets, return_outputs=False)
        if tied is not None:
            dist.all_reduce(tied.grad, group=pair)
        squares = get_total_norm(each.grad for each in counted).square()
        dist.all_reduce(squares)
        clip_grads_with_norm_(parameters, CLIP_GRAD_NORM, squares.sqrt())
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).sum().item() if losses else None

    return step


def _balanced_cuts(model: PreTrainedModel, count: int, workload: Workload) -> list[slice]:
    """Runs of layers that take equal times, by the first rank's timing of the head and a layer."""
    ids = torch.zeros(workload.micro_rows, workload.seq_len, dtype=torch.long, device=model.device)
    hidden = torch.randn(*ids.shape, model.config.hidden_size, device=model.device)
    layer = _Chunk(model, slice(0, 1), False, False, workload)
    head = _Chunk(model, slice(0, 0), False, True, workload)

    def seconds(chunk: _Chunk) -> float:
        def both_passes() -> None:
            output = chunk(hidden.requires_grad_())
            is_head = chunk is head
            loss = model.loss_function(output, ids, output.size(-1)) if is_head else output.sum()
            loss.backward()
            torch.get_device_module(model.device).synchronize()

        return min(timeit.repeat(both_passes, number=1, repeat=3))

    head_in_layers = torch.tensor(seconds(head) / seconds(layer), device=model.device)
    model.zero_grad()
    dist.broadcast(head_in_layers, 0)
    layers = model.config.num_hidden_layers
    if layers < count - 1:
        raise UnsupportedError(f"{count} chunks need {count - 1} layers, but there are {layers}.")
    # A head that outweighs its share has the last chunk to itself.
    share = min((layers + head_in_layers.item()) / count, layers / (count - 1))
    starts = [max(number, round(number * share)) for number in range(count)]
    return [slice(start, stop) for start, stop in pairwise([*starts, layers])]
