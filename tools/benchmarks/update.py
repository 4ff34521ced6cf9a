"""Times the whole mixed-precision update beside torch's fused AdamW and the speed of memory.

Both update GPT-2's 124M parameters: take the gradients' norm, clip, run AdamW on fp32 masters and
write bf16 weights. Ours is `engine.step()` itself, whose gradients are in fp32 already; torch's
starts from bf16 ones, and is timed from fp32 ones as well.
"""

import torch
from torch import Tensor, nn

import meshwright as mw
from tools.benchmarks.timing import Call, Traffic, median_seconds, memory_loops, parse_device

# The fewest bytes a parameter: the gradient twice and three fp32 states in; those and a half out.
READ, WRITTEN = 2 * 4 + 3 * 4, 3 * 4 + 2


def gpt2_shapes(width: int) -> list[tuple[int, ...]]:
    matrices = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
    block = [*matrices, *((columns,) for _, columns in matrices), *[(width,)] * 4]
    return [(50257, width), (1024, width), *block * 12, (width,), (width,)]


def ours(weights: list[Tensor], gradients: list[Tensor]) -> Call:
    model = nn.ParameterList(weight.clone() for weight in weights)
    strategy = mw.Strategy(precision="bf16", clip_grad_norm=1.0)
    engine = mw.initialize(model, mw.HybridAdam(model.parameters(), weight_decay=0.01), strategy)
    engine.backward(torch.stack(list(map(torch.sum, map(torch.mul, model, gradients)))).sum())
    assert engine._parts.update is not None
    held = engine._parts.update.gradients
    held.clear = held.hide  # type: ignore[method-assign]  # every step finds the same gradients
    return engine.step


def torch_fused(weights: list[Tensor], gradients: list[Tensor]) -> tuple[Call, Call]:
    masters = [weight.clone() for weight in weights]
    halves = [weight.bfloat16() for weight in weights]
    wide = [gradient.float() for gradient in gradients]
    for master, gradient in zip(masters, wide, strict=True):
        master.grad = gradient
    optimizer = torch.optim.AdamW(masters, fused=True)

    def from_fp32() -> None:
        nn.utils.clip_grad_norm_(masters, 1.0, foreach=True)
        optimizer.step()
        torch._foreach_copy_(halves, masters)

    def from_bf16() -> None:
        torch._foreach_copy_(wide, gradients)
        from_fp32()

    return from_bf16, from_fp32


def main() -> None:
    device, tiny = parse_device(__doc__)
    mw.launch(backend="gloo" if device.type == "cpu" else "auto")
    weights = [torch.randn(shape, device=device) for shape in gpt2_shapes(8 if tiny else 768)]
    gradients = [torch.randn_like(weight, dtype=torch.bfloat16) for weight in weights]
    size = sum(map(Tensor.numel, weights))
    from_bf16, from_fp32 = torch_fused(weights, gradients)
    updates = {
        "Meshwright": ours(weights, gradients),
        "torch fused AdamW, clip and casts": from_bf16,
        "the same, from fp32 gradients": from_fp32,
    }
    loops = memory_loops(2 * size, device)
    seconds = median_seconds(updates | {name: loops[name][0] for name in loops}, device)

    print("| Update | ms | Relative to ours |\n|---|--:|--:|")
    for name in updates:
        print(
            f"| {name} | {seconds[name] * 1e3:.1f} | {seconds[name] / seconds['Meshwright']:.2f}x |"
        )
    print("\n| Loop | GB/s read | GB/s read and written | Ours, as a share of each |")
    print("|---|--:|--:|--:|")
    traffic = {"Meshwright": Traffic(READ * size, WRITTEN * size)}
    traffic |= {name: moved for name, (_, moved) in loops.items()}
    rates = {
        name: (each.read / seconds[name], sum(each) / seconds[name])
        for name, each in traffic.items()
    }
    for name, (read, both) in rates.items():
        shares = f"{rates['Meshwright'][0] / read:.0%}, {rates['Meshwright'][1] / both:.0%}"
        print(f"| {name} | {read / 1e9:.1f} | {both / 1e9:.1f} | {shares} |")


if __name__ == "__main__":
    main()
