"""The example, the benchmarks and the sweep for tensor and pipeline parallelism, at tiny sizes."""

import pytest
import torch
import transformers

from meshwright.pipeline import Action
from tests.train.test_scripts import run_python
from tests.train.tiny_model import save_tiny_model
from tools.benchmarks.training.idle import Idle, idle_shares


def save_with_tokenizer(folder, model_class, **settings):
    save_tiny_model(folder)
    tokens = {"vocab_size": 258, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(0)
    model_class(model_class.config_class(**tokens, **settings)).save_pretrained(folder)
    return folder


def cells(lines, *starts):
    return [line.strip("| ").split(" | ") for line in lines if line.startswith(starts)]


@pytest.mark.dist_4gpu
def test_whisper_learns_on_two_stages_that_are_each_divided_in_two(tmp_path):
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
    save_with_tokenizer(
        tmp_path,
        transformers.WhisperForConditionalGeneration,
        **{
            f"{part}_{name}": size
            for part in ("encoder", "decoder")
            for name, size in sizes.items()
        },
        d_model=64,
        max_source_positions=100,
        decoder_start_token_id=0,
    )
    transformers.WhisperFeatureExtractor(chunk_length=2).save_pretrained(tmp_path)
    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=4"
    lines = run_python(*torchrun, "examples/whisper.py", tmp_path, "6")
    losses = [float(line.split()[-1]) for line in lines]
    assert len(losses) == 6
    assert losses[-1] < losses[0] - 0.1


@pytest.mark.dist_2gpu
@pytest.mark.parametrize(
    "contenders",
    ["meshwright-zero-bubble torch-1f1b torch-zero-bubble", "tensor"],
    ids=["pipeline", "tensor"],
)
def test_the_benchmark_gives_us_and_the_peers_the_same_work(tmp_path, contenders):
    if contenders == "tensor":
        pytest.importorskip("accelerate", reason="transformers' tensor parallelism needs it")
    save_with_tokenizer(
        tmp_path,
        transformers.LlamaForCausalLM,
        hidden_size=72,
        intermediate_size=64,
        num_hidden_layers=4,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    flags = f"--contenders {contenders} --precisions fp32 --seq-len 16 --rounds 2 --heads 12 4"
    lines = run_python("-m", "tools.benchmarks.train_step", "--models", tmp_path, *flags.split())
    (ours, *stages), peers = cells(lines, "| Meshwright"), cells(lines, "| t")
    assert "1.00x" in [peer[3] for peer in peers]
    for peer in peers:
        assert list(map(float, peer[5:7])) == pytest.approx(list(map(float, ours[5:7])), abs=2e-4)
    assert [stage[1] for stage in stages] == ([] if contenders == "tensor" else ["0", "1"])


def test_a_slow_message_is_measured_but_not_predicted():
    first = [(Action("forward", 0, 0), 0, 1), (Action("backward", 0, 0), 8, 10)]
    second = [(Action("forward", 1, 0), 1, 3), (Action("backward", 1, 0), 3, 6)]
    assert idle_shares([first, second]) == [Idle(0.7, 5 / 8, 0.5), Idle(0.5, 3 / 8, 0.5)]


@pytest.mark.dist_2gpu
def test_the_sweep_sorts_the_models_that_it_is_asked_for():
    lines = run_python("-m", "tools.support_table", "--only", "^OPTFor", "^Reformer")
    assert cells(lines, "| `") == [
        [f"`{name}=2`", "1", "0", "1", "0", "0"] for name in ("pp", "tp")
    ]
    assert "OPT" in lines
    assert cells(lines, "| Reformer")
