"""Seeds that follow from torch's generator, so that `manual_seed` and recomputation replay them."""

import random

import numpy as np
import torch


def draw_seed() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def derive_seed(*numbers: int) -> int:
    """The same in every process, and unrelated to that of any other numbers."""
    return hash(numbers) % 2**62


def reseed(seed: int, device: torch.device) -> None:
    """Seeds the CPU's generator, and that of `device`."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def reseed_all(seed: int, device: torch.device) -> None:
    """Python's and NumPy's too, with which models mask and mix their inputs."""
    reseed(seed, device)
    random.seed(seed)
    np.random.seed(seed % 2**32)
