"""The peer for tensor parallelism: the plan that transformers ships, on torch's DTensor."""

import torch
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from transformers.distributed import DistributedConfig

from tools.benchmarks.training.workload import ADAMW, CLIP_GRAD_NORM, Batch, TrainStep, Workload


def transformers_tp(workload: Workload) -> TrainStep:
    workload.join()
    model = workload.load_model(distributed_config=DistributedConfig(tp_size=workload.ranks))
    # One fused call cannot mix DTensors with plain tensors.
    split = [each for each in model.parameters() if isinstance(each, DTensor)]
    whole = [each for each in model.parameters() if not isinstance(each, DTensor)]
    groups = [group for group in (split, whole) if group]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups], fused=True, **ADAMW)

    def step(batch: Batch) -> float:
        microbatches, total = workload.microbatches(batch), 0.0
        for microbatch in microbatches:
            with workload.autocast():
                loss = model(**microbatch).loss / len(microbatches)
            loss.backward()
            total += loss.item()
        norms = [get_total_norm(each.grad for each in group) for group in groups]
        norms = [norm.full_tensor() if isinstance(norm, DTensor) else norm for norm in norms]
        for group in groups:
            clip_grads_with_norm_(group, CLIP_GRAD_NORM, torch.stack(norms).norm())
        optimizer.step()
        optimizer.zero_grad()
        return total

    return step
