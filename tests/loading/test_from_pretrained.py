import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from meshwright.errors import UnsupportedError
from meshwright.loading import from_pretrained, lazy_init, materialise, source_of
from meshwright.loading.files import StoredTensor
from tests.models import FAMILIES, stock_model

IDS = torch.arange(3, 19).view(2, 8)
INDEX = "model.safetensors.index.json"


def assert_loads_as_transformers_does(kind, folder, **options):
    model = from_pretrained(kind, folder, **options)
    plain = kind.from_pretrained(folder, **options)
    assert all(not any(each.stride()) and source_of(each) for each in model.parameters())
    assert type(model) is type(plain) and not model.training
    torch.testing.assert_close(*(dict(each.named_buffers()) for each in (model, plain)))
    materialise(model)
    # This leaves out the second name of a tie, and compares types too.
    parameters = [dict(each.named_parameters()) for each in (model, plain)]
    torch.testing.assert_close(*parameters, rtol=0, atol=0)
    assert torch.equal(model(IDS, labels=IDS).logits, plain(IDS, labels=IDS).logits)
    return model


def saved(family, folder, **options):
    model = stock_model(family)
    model.save_pretrained(folder, **options)
    return model


def rewrite(path, change):
    save_file(change(load_file(path)), path.with_suffix(".new"), {"format": "pt"})
    path.with_suffix(".new").replace(path)


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("family", FAMILIES)
def test_families(family, tmp_path):
    model = saved(family, tmp_path, max_shard_size="100KB")
    assert_loads_as_transformers_does(type(model), tmp_path)


def test_options_reach_transformers(tmp_path):
    model = stock_model("llama")
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path / "inner")
    options = {"subfolder": "inner", "attn_implementation": "eager", "rms_norm_eps": 0.5}
    loaded = assert_loads_as_transformers_does(AutoModelForCausalLM, tmp_path, **options)
    assert (loaded.config._attn_implementation, loaded.config.rms_norm_eps) == ("eager", 0.5)
    assert loaded.generation_config.max_new_tokens == 7


def test_half_precision_keeps_the_files_digits_and_fp32_modules(tmp_path):
    original = saved("t5", tmp_path)
    model = assert_loads_as_transformers_does(type(original), tmp_path, dtype=torch.float16)
    assert {each.dtype for each in model.parameters()} == {torch.float16, torch.float32}
    model = copy.deepcopy(from_pretrained(type(original), tmp_path, dtype=torch.float16))
    (part,) = source_of(model.shared.weight).read([(slice(2, 9), slice(5, 6))])
    assert torch.equal(part, original.shared.weight[2:9, 5:6])


def test_a_bin_file_of_the_base_model_without_a_dtype(tmp_path):
    model = stock_model("gpt2").bfloat16()
    model.config.save_pretrained(tmp_path)
    torch.save(model.transformer.state_dict(), tmp_path / "pytorch_model.bin")
    loaded = assert_loads_as_transformers_does(AutoModelForCausalLM, tmp_path)
    assert loaded.dtype == torch.bfloat16


def test_a_tie_that_the_file_contradicts_is_undone(tmp_path):
    saved("qwen3", tmp_path)
    configure(tmp_path, tie_word_embeddings=True)
    model = assert_loads_as_transformers_does(AutoModelForCausalLM, tmp_path)
    assert model.lm_head.weight is not model.model.embed_tokens.weight


def test_only_the_experts_asked_for_are_read_with_all_their_digits(tmp_path, monkeypatch):
    original = saved("mixtral", tmp_path).model.layers[1].mlp.experts.gate_up_proj
    model = from_pretrained(AutoModelForCausalLM, tmp_path, dtype=torch.bfloat16)
    names, read = [], StoredTensor.read
    monkeypatch.setattr(
        StoredTensor, "read", lambda self, box: names.append(self.name) or read(self, box)
    )
    box = (slice(5, 6), slice(70, 90), slice(0, 48))
    (part,) = source_of(model.model.layers[1].mlp.experts.gate_up_proj).read([box])
    assert torch.equal(part, original[box])
    assert [name.partition("experts.")[2] for name in names] == ["5.w1.weight", "5.w3.weight"]
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_a_new_head_is_seeded_and_reported(tmp_path):
    saved("llama", tmp_path)

    def head(seed):
        torch.manual_seed(seed)
        model, report = from_pretrained(
            AutoModelForSequenceClassification, tmp_path, num_labels=50, output_loading_info=True
        )
        assert set(report["missing_keys"]) == {"score.weight"}
        return materialise(model).score.weight

    assert torch.equal(head(0), head(0)) and not torch.equal(head(0), head(1))
    assert head(0).std().item() == pytest.approx(0.1, rel=0.1)


def test_inside_lazy_init(tmp_path):
    original = saved("mixtral", tmp_path)
    with lazy_init():
        ours = from_pretrained(AutoModelForCausalLM, tmp_path)
        ours.resize_token_embeddings(104)
        theirs = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(materialise(theirs)(IDS).logits, original(IDS).logits)
    assert torch.equal(materialise(ours).lm_head.weight[:101], original.lm_head.weight)


def test_fingerprints_follow_the_contents_and_not_the_path(tmp_path):
    saved("llama", tmp_path / "one"), saved("llama", tmp_path / "other")
    shutil.copytree(tmp_path / "one", tmp_path / "copy")
    one, same, other = (
        source_of(from_pretrained(AutoModelForCausalLM, tmp_path / name).lm_head.weight).fingerprint
        for name in ("one", "copy", "other")
    )
    assert one == same != other


def _second_shard(folder):
    return sorted(folder.glob("model-*"))[1]


def _drop_an_expert(folder):
    index = json.loads((folder / INDEX).read_text())
    name = "model.layers.0.block_sparse_moe.experts.3.w1.weight"
    shard = folder / index["weight_map"].pop(name)
    rewrite(shard, lambda state: {key: each for key, each in state.items() if key != name})
    (folder / INDEX).write_text(json.dumps(index))


DAMAGE = {
    "missing shard": (lambda folder: _second_shard(folder).unlink(), "model-00002"),
    "truncated shard": (
        lambda folder: _second_shard(folder).write_bytes(_second_shard(folder).read_bytes()[:-9]),
        "model-00002",
    ),
    "pointer for a shard": (
        lambda folder: _second_shard(folder).write_text("version 1\noid sha256:0\nsize 7\n"),
        "model-00002",
    ),
    "emptied shard": (
        lambda folder: rewrite(_second_shard(folder), lambda state: {}),
        "index, but model-00002",
    ),
    "missing expert": (_drop_an_expert, "layers.0.mlp.experts.gate_up_proj"),
    "wrong shape": (lambda folder: configure(folder, vocab_size=99), r"lm_head.weight.*101, 48"),
    "quantised": (
        lambda folder: configure(folder, quantization_config={"quant_method": "gptq", "bits": 4}),
        "quantised",
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_refused_at_once_and_by_name(damage, tmp_path):
    saved("mixtral", tmp_path, max_shard_size="300KB")
    change, message = DAMAGE[damage]
    change(tmp_path)
    with pytest.raises(UnsupportedError, match=message):
        from_pretrained(AutoModelForCausalLM, tmp_path)


def test_other_refusals(tmp_path):
    saved("llama", tmp_path)
    with pytest.raises(UnsupportedError, match="Leave device_map out"):
        from_pretrained(AutoModelForCausalLM, tmp_path, device_map="auto")
    model = from_pretrained(AutoModelForCausalLM, tmp_path)
    rewrite(tmp_path / "model.safetensors", lambda state: {"other": torch.ones(3)})
    with pytest.raises(UnsupportedError, match="changed since from_pretrained"):
        materialise(model)
    with pytest.raises(UnsupportedError, match="none of the weights of LlamaForCausalLM"):
        from_pretrained(transformers.LlamaForCausalLM, tmp_path)
