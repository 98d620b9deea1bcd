import importlib
import json

import huggingface_hub
import pytest
import torch
from huggingface_hub import errors
from torch import nn

from lamella.errors import UserError
from lamella.state import read_weights, resolve_model, save_weights
from tests.support.tiny import tiny_model


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


def test_a_cached_sharded_model_is_found_offline_through_its_links(tmp_path, cache):
    model = nn.Linear(4, 4)
    save_weights(tmp_path / "files", model, shard_bytes=1)
    (tmp_path / "files/config.json").write_text("{}")
    repository, commit = cache / "models--owner--name", "a" * 40
    for part in ("blobs", "refs", f"snapshots/{commit}"):
        (repository / part).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    for number, path in enumerate(list((tmp_path / "files").iterdir())):
        path.rename(repository / f"blobs/{number}")
        (repository / "snapshots" / commit / path.name).symlink_to(f"../../blobs/{number}")
    torch.testing.assert_close(dict(read_weights(resolve_model("owner/name"))), dict(model.state_dict()))


def test_offline_and_not_cached(cache):
    with pytest.raises(UserError, match=r"no folder owner/name.*cannot be reached"):
        resolve_model("owner/name")


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (404, "RepoNotFound", "no such model"),
        (401, "RepoNotFound", "no such model"),
        (403, "", "denies access"),
        (403, "GatedRepo", "is gated. Accept its terms"),
        (503, "", "answers HTTP 503"),
    ],
)
def test_the_hubs_refusals_are_explained(cache, monkeypatch, status, code, message):
    from huggingface_hub.utils import _http

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    httpx = importlib.import_module(errors.HTTPError.__module__)  # Whichever the Hub client is built on.
    transport = httpx.MockTransport(lambda request: httpx.Response(status, headers={"X-Error-Code": code}))
    monkeypatch.setattr(_http, "_GLOBAL_CLIENT", httpx.Client(transport=transport))
    with pytest.raises(UserError, match=message):
        resolve_model("owner/name")


def test_local_mistakes(tmp_path, cache):
    folder = tiny_model(tmp_path / "run" / "model")
    assert resolve_model(str(folder)) == folder
    (tmp_path / "adapter_config.json").touch()
    mistakes = {
        str(tmp_path): "give it with --adapter",
        str(tmp_path / "absent"): "does not exist",
        "./absent": "does not exist",
        "": "does not exist",
        str(folder / "config.json"): "is a file",
        str(folder.parent): "no config.json.*model/ folder",
    }
    for name, message in mistakes.items():
        with pytest.raises(UserError, match=message):
            resolve_model(name)

    (folder / "model.safetensors").unlink()
    assert resolve_model(folder, weights=False) == folder
    with pytest.raises(UserError, match="--from-scratch"):
        resolve_model(folder)
    (folder / "config.json").write_text('{"model_type": ')
    with pytest.raises(UserError, match=r"Cannot read .*config\.json"):
        resolve_model(folder)


def test_a_model_that_needs_its_own_code_is_refused(tmp_path):
    config = {"model_type": "homemade", "auto_map": {"AutoConfig": "homemade.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="never run"):
        resolve_model(tmp_path, weights=False)
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "llama"}))
    assert resolve_model(tmp_path, weights=False) == tmp_path


@pytest.mark.hub
def test_a_real_model_is_fetched():
    folder = resolve_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert read_weights(folder)["model.embed_tokens.weight"].shape == (49152, 576)
    assert (folder / "tokenizer.json").is_file()
