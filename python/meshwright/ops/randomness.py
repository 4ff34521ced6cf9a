"""Seeds that follow from torch's generator, so that `manual_seed` and recomputation replay them."""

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
