"""Teaches Whisper to read tones as digits, on four ranks: two stages, each divided in two.

torchrun --nproc-per-node 4 examples/whisper.py openai/whisper-tiny 10
"""

import sys

import torch
from transformers import AutoFeatureExtractor, AutoTokenizer, WhisperForConditionalGeneration

import meshwright as mw

name, steps = sys.argv[1:]
world = mw.launch(seed=0)

model = WhisperForConditionalGeneration.from_pretrained(name).train()
optimizer = mw.HybridAdam(model.parameters(), lr=1e-4)
engine = mw.initialize(model, optimizer, mw.Strategy(tp=2, pp=2, clip_grad_norm=1.0))

extractor, tokenizer = (
    AutoFeatureExtractor.from_pretrained(name),
    AutoTokenizer.from_pretrained(name),
)
rate = extractor.sampling_rate
# The ranks that share one copy of the model must be given the same micro-batches.
generator = torch.Generator().manual_seed(engine.dp_rank)


def microbatch():
    """One clip of three to six tones, each a digit's pitch for a quarter of a second."""
    count = int(torch.randint(3, 7, (), generator=generator))
    digits = torch.randint(10, (count,), generator=generator)
    pitches, times = 300 + 200 * digits, torch.arange(rate // 4) / rate
    audio = torch.sin(2 * torch.pi * pitches[:, None] * times).flatten()
    features = extractor(audio.numpy(), sampling_rate=rate, return_tensors="pt").input_features
    tokens = tokenizer("".join(f" {digit}" for digit in digits.tolist()), return_tensors="pt")
    # The model puts the first token in front of the labels itself.
    return {"input_features": features, "labels": tokens.input_ids[:, 1:]}


for step in range(int(steps)):
    result = engine.train_step([microbatch() for _ in range(4)])
    if world.rank == 0:
        print(f"step {step + 1}  loss {result.loss:.3f}")
