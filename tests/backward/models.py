"""Small models, each with a function from the model and a step number to a loss."""

import copy
from collections import Counter

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lamella.models import Decoder, DecoderConfig

POLICIES = [mode + place for mode in ("keep", "selective", "recompute") for place in ("", "+offload")]
EAGER_GRAPHS = {"backend": "aot_eager"}


def batch(step, *shape, classes=3):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(*shape, generator=generator), torch.randint(classes, shape[:1], generator=generator)


def tokens(step, rows=2, length=6):
    return torch.randint(3, 32, (rows, length), generator=torch.Generator().manual_seed(step))


def mlp(depth=3, dropout=0.0):
    blocks = [nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(dropout), nn.Linear(16, 8)) for _ in range(depth)]
    return nn.Sequential(*blocks)


def mlp_loss(model, step=0):
    x, y = batch(step, 7, 8)
    return F.cross_entropy(model(x), y)


def cnn():
    def stage(inputs):
        return nn.Sequential(nn.Conv2d(inputs, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.Dropout(0.3))

    return nn.Sequential(stage(2), stage(4), nn.Flatten(), nn.Linear(64, 3))


def cnn_loss(model, step=0):
    x, y = batch(step, 5, 2, 4, 4)
    return F.cross_entropy(model(x), y)


def decoder(layers=2):
    shape = {"hidden_size": 16, "intermediate_size": 24, "heads": 2, "kv_heads": 1, "head_dim": 8}
    return Decoder(DecoderConfig(vocab_size=32, layers=layers, qk_norm=True, **shape))


def decoder_loss(model, step=0):
    ids, positions = tokens(step), torch.tensor([[0, 1, 2, 0, 1, 2], [0, 1, 2, 3, 0, 1]])
    return model(ids, positions=positions, targets=ids.roll(-1, 1)).total / ids.numel()


def gpt2(layers=2):
    ids = {"bos_token_id": 1, "eos_token_id": 1}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=layers, n_head=2, **ids)
    )


def bert(layers=2):
    shape = {"hidden_size": 16, "num_hidden_layers": layers, "num_attention_heads": 2, "intermediate_size": 24}
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=32, **shape))


def t5(layers=2):
    shape = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": layers, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=32, decoder_start_token_id=0, **shape)
    )


def transformers_loss(model, step=0):
    """With the model's defaults: dropout, and a key-value cache that each layer appends to."""
    ids, mask = tokens(step), torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    return model(input_ids=ids, attention_mask=mask, labels=ids).loss


MODELS = {
    "mlp": (mlp, mlp_loss),
    "cnn": (cnn, cnn_loss),
    "decoder": (decoder, decoder_loss),
    "gpt2": (gpt2, transformers_loss),
    "bert": (bert, transformers_loss),
    "t5": (t5, transformers_loss),
}


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(8, 8)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def chain_of(function, depth=2):
    return nn.Sequential(*(Lambda(function) for _ in range(depth)))


class Operators(TorchDispatchMode):
    def __enter__(self):
        self.counts = Counter()
        super().__enter__()
        return self.counts

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x.clone())


def twins(model):
    return model, copy.deepcopy(model)


def gradients(model, loss_fn, seed=1):
    """The gradients and buffers after one backward pass, and the random number that comes next."""
    torch.manual_seed(seed)
    model.zero_grad()
    loss_fn(model).backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert grads
    return grads | dict(model.named_buffers()) | {"next random number": torch.rand(())}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
