"""Plans for quantized weights, and for an embedding on the host."""

import re

import pytest
import torch
import torch.nn.functional as F

import lamella
from lamella.residency import mapped_from_host
from tests.support.tiny import tiny_config

GIB = 2**30
QLORA = {"lora_rank": 16, "quantize": "nf4", "batch_size": 2}


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    folder = tmp_path_factory.mktemp("8b")
    shape = {"vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 8192}
    tiny_config(**shape, **heads).save_pretrained(folder)
    return folder


def test_a_plan_counts_the_packed_bytes_and_moves_the_embedding_only_when_that_pays(llama_8b):
    roomy, tight = (lamella.plan(llama_8b, memory=memory, **QLORA) for memory in ("80GiB", "7GiB"))
    table, blocks, adapters = 128_256 * 4096, 32 * 4096 * (6144 + 4096 + 3 * 14_336), 41_943_040
    expected = 2 * (2 * table + adapters) + blocks * 4.15 / 8
    assert roomy["breakdown"]["parameters"] == pytest.approx(expected, rel=0.002)
    assert (roomy["embedding_on_host"], tight["embedding_on_host"], tight["fits"]) == (False, True, True)
    assert roomy["breakdown"]["parameters"] - tight["breakdown"]["parameters"] == 2 * table
    assert tight["host_bytes"] >= GIB


@pytest.mark.parametrize(("options", "flags"), [({"lora_rank": 16}, "nf4,"), ({}, "nf4 --lora-rank 16,")])
def test_a_refusal_names_quantizing_with_the_memory_that_it_needs(llama_8b, options, flags):
    refused = lamella.plan(llama_8b, memory="8GiB", batch_size=2, **options)
    assert not refused["fits"]
    needed = float(re.search(f"--quantize {flags} which .* needs ([0-9.]+) GiB", refused["advice"])[1])
    fits = [lamella.plan(llama_8b, memory=f"{needed + more}GiB", **QLORA)["fits"] for more in (-0.1, 0.1)]
    assert fits == [False, True]


def test_a_published_model_is_planned_from_its_config_alone(tmp_path):
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_use_double_quant": True}
    tiny_config(hidden_size=256, quantization_config=settings).save_pretrained(tmp_path / "published")
    tiny_config(hidden_size=256).save_pretrained(tmp_path / "plain")
    published, quantized = lamella.plan(tmp_path / "published", lora_rank=16), lamella.plan(tmp_path / "plain", **QLORA)
    assert published["breakdown"]["parameters"] == quantized["breakdown"]["parameters"]


def test_packed_weights_count_as_many_parameters_as_their_floats(llama_8b):
    for options in (QLORA, {"lora_rank": 16}):
        assert "8,072,204,288 parameters" in str(lamella.plan(llama_8b, memory="80GiB", **options))


@pytest.mark.gpu
def test_an_embedding_on_the_host_takes_none_of_the_gpus_memory():
    values, ids = torch.randn(1000, 256).bfloat16(), torch.randint(1000, (77,))
    before = torch.cuda.memory_allocated()
    table = mapped_from_host(values.shape, values.dtype, torch.device("cuda")).copy_(values)
    assert table.is_cuda
    assert torch.cuda.memory_allocated() == before
    assert torch.equal(F.embedding(ids.cuda(), table).cpu(), values[ids])
    assert torch.equal(table.cpu(), values)
