"""Import, export and checkpoints on real ranks, against one process."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from lamella.errors import UserError
from lamella.state import (
    Checkpoints,
    decoder_mapper,
    export_model,
    load_weights,
    model_state,
    read_checkpoint,
    save_weights,
    shard,
)
from lamella.state.run_folder import RunFolder
from tests.state.faults import file_size_limit
from tests.state.test_weights import load_decoder
from tests.support.ranks import run_ranks
from tests.support.tiny import tiny_model

LAYOUTS = ["replicated", "fsdp", "fsdp over tp", "stages"]


def whole(tensor):
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach().clone()


def blank_state(source, layout):
    model = load_decoder(source)
    for parameter in model.parameters():
        parameter.detach().fill_(float("nan"))
    if layout == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    if layout == "fsdp over tp":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("fsdp", "tp"))
        placements = {"qkv": Shard(0), "gate_up": Shard(0), "embed": Shard(0), "out": Shard(1), "down": Shard(1)}
        for name, module in model.named_modules():
            if hasattr(module, "weight"):
                placement = placements.get(name.rpartition(".")[2], Replicate())
                module.weight = nn.Parameter(distribute_tensor(module.weight.detach(), mesh["tp"], [placement]))
        fully_shard(model, mesh=mesh["fsdp"])
        assert isinstance(model.embed.weight.placements[0], _StridedShard)
    state = model_state(model)
    if layout == "stages":  # Both stages have the embedding, as when it is tied.
        own = ("embed", "blocks.0") if dist.get_rank() % 2 else ("embed", "blocks.1", "norm", "head")
        state = {name: tensor for name, tensor in state.items() if name.startswith(own)}
    return model.config, state


def step(state, optimizer, seed):
    for name, parameter in state.items():
        gradient = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(seed + len(name)))
        if isinstance(parameter, DTensor):
            gradient = shard(name, parameter.device_mesh, parameter.placements)({name: gradient})[name]
        parameter.grad = gradient
    optimizer.step()


def import_export_and_save(root):
    group, results = dist.group.WORLD, {}
    for layout in LAYOUTS:
        config, state = blank_state(root / "source", layout)
        load_weights(state, root / "source", decoder_mapper(config))
        results[layout] = {name: whole(tensor) for name, tensor in state.items()}
        export_model(root / layout / "model", state, decoder_mapper(config), source=root / "source", group=group)
        optimizer = torch.optim.AdamW(state.values())
        step(state, optimizer, 1)
        extra = {"shared": torch.full((dist.get_rank() + 1,), dist.get_rank()), f"rank {dist.get_rank()}": layout}
        with Checkpoints(root / layout / "checkpoints", group=group) as saver:
            saver.save(1, state, optimizer, extra)
            dist.all_reduce(torch.ones(1))
    return results | {"errors": errors(root, group)}


def errors(root, group):
    def save():
        with limit(3), Checkpoints(root / "full", group=group) as saver:
            saver.save(1, {f"weight {dist.get_rank()}": torch.zeros(5000)})

    def export():
        with limit(0):
            save_weights(root / "full", {f"weight {dist.get_rank()}": torch.zeros(5000)}, group=group, shard_bytes=1)

    def scattered():
        mesh = init_device_mesh("cpu", (4,))
        save_weights(
            root / "full", shard("w", mesh, [_StridedShard(0, split_factor=2)])({"w": torch.zeros(16)}), group=group
        )

    def other_data():
        Checkpoints(root / "full", identity={"data": dist.get_rank() // 2}, group=group)

    def limit(rank):
        return file_size_limit(10_000) if dist.get_rank() == rank else contextlib.nullcontext()

    messages = []
    for work in (
        save,
        export,
        scattered,
        other_data,
        RunFolder(root / "fsdp/model/config.json", group=group).__enter__,
    ):
        with pytest.raises(UserError) as error:
            work()
        messages.append(str(error.value))
    return messages


def resume(root, layouts):
    results = {}
    for saved_as in LAYOUTS:
        for layout in layouts:
            _, state = blank_state(root / "source", layout)
            optimizer = torch.optim.AdamW(state.values())
            with Checkpoints(root / saved_as / "checkpoints", group=dist.group.WORLD) as loader:
                _, extra = loader.restore(state, optimizer)
            step(state, optimizer, 2)
            results[saved_as, layout] = {name: whole(tensor) for name, tensor in state.items()}, extra
    return results


def on_four_ranks(root):
    return import_export_and_save(root) | {"resumed": resume(root, ["fsdp over tp"])}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    # Neither 3 nor 4 divides the hidden size, and with 4 ranks one of them has no row of the norms.
    return tiny_model(
        tmp_path_factory.mktemp("sharded") / "source", hidden_size=5, num_attention_heads=5, num_key_value_heads=1
    ).parent


@pytest.fixture(scope="module")
def four_ranks(root):
    return run_ranks(4, on_four_ranks, root)


def assert_part_of(part, expected):
    assert len(part) > 5
    torch.testing.assert_close(part, {name: expected[name] for name in part}, rtol=0, atol=0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_import_and_export_on_a_layout(root, four_ranks, layout):
    for rank in four_ranks:
        assert_part_of(rank[layout], model_state(load_decoder(root / "source")))
    exported, source = (load_file(root / at / "model.safetensors") for at in (f"{layout}/model", "source"))
    torch.testing.assert_close(exported, source, rtol=0, atol=0)


def test_a_checkpoint_of_any_layout_resumes_on_any_other(root, four_ranks):
    expected = model_state(load_decoder(root / "source"))
    optimizer = torch.optim.AdamW(expected.values())
    step(expected, optimizer, 1)
    for layout in LAYOUTS:
        assert_part_of(dict(read_checkpoint(root / layout)), expected)
    step(expected, optimizer, 2)

    results = [rank["resumed"] for rank in four_ranks] + run_ranks(3, resume, root, ["fsdp", "stages"])
    for result in [*results, resume(root, ["replicated"])]:
        for (saved_as, _), (state, extra) in result.items():
            assert_part_of(state, expected)
            assert extra.pop("shared").tolist() == [0]
            assert extra == {f"rank {rank}": saved_as for rank in range(4)}


def test_replicas_are_stored_once(root, four_ranks):
    sizes = [path.stat().st_size for path in sorted((root / "replicated").glob("checkpoints/*/*.distcp"))]
    assert sizes[0] > 0 and sizes[1:] == [0, 0, 0]


def test_one_ranks_error_reaches_all(root, four_ranks):
    messages = four_ranks[0]["errors"]
    assert [rank["errors"] for rank in four_ranks] == [messages] * 4
    causes = ["too large", "too large", "scattered rows", "to rank 2, data was 0 and is now 1", "Cannot write"]
    for message, cause in zip(messages, causes, strict=True):
        assert cause in message
    assert not any((root / "full").iterdir())
