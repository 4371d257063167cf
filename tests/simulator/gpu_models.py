"""Functions as people write them for a GPU, to be estimated without one."""

import copy
import ctypes
import math
import random

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH = 1024


def _mlp():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))


def _mean(model, inputs):
    return model(inputs).mean()


def plain(batch=4096):
    return _mlp(), torch.randn(batch, WIDTH), _mean


def placed(how, batch=4096):
    if how == "context":
        with torch.device("cuda"):
            return plain(batch)
    if how == "meta":
        with torch.device("meta"):
            model = _mlp()
        return model.to_empty(device="cuda"), torch.randn(batch, WIDTH, device=DEVICE), _mean
    if how == "copied":
        return (
            copy.deepcopy(_mlp().cuda()),
            copy.deepcopy(torch.randn(batch, WIDTH).pin_memory().cuda()),
            _mean,
        )
    if how == "numpy":
        data = torch.from_numpy(np.zeros((50 * batch, WIDTH), dtype="float32"))
        return _mlp(), data[:batch], lambda m, x: _mean(m, x) * data.ndim
    data = torch.randn(10**7, WIDTH)  # 41 GB, which stay on the host
    return (
        _mlp().to(DEVICE),
        data[:batch].to("cuda:0", non_blocking=True),
        lambda m, x: _mean(m, x) * data.ndim,
    )


def own_autocast(device_type, recompute=False, batch=4096):
    def body(model, inputs):
        assert inputs.is_cuda and inputs.device.type == "cuda"
        hidden = model(inputs)
        assert hidden.dtype == (torch.float16 if device_type == "cuda" else torch.float32)
        assert hidden.softmax(-1).dtype == hidden.exp().dtype == torch.float32  # not so on a CPU
        with torch.autocast(hidden.device.type, enabled=False):
            assert model(inputs).dtype == torch.float32
        return hidden.mean()

    def loss_fn(model, inputs):
        with torch.autocast(device_type):
            return checkpoint(body, model, inputs, use_reentrant=False) if recompute else body(model, inputs)

    return _mlp(), torch.randn(batch, WIDTH), loss_fn


def own_optimizer(capturable=False):
    return *plain(batch=1), lambda weights: torch.optim.AdamW(weights, capturable=capturable)


def reads(how):
    def loss_fn(model, inputs):
        hidden = model(inputs)
        if how == "branch" and hidden.sum() > 0:
            hidden = hidden * 2
        if how == "mask":
            hidden = hidden[hidden > 0]
        if how == "list":
            hidden[0].tolist()
        if how == "print":
            print(hidden)
        if how == "weight":
            float(model[0].bias[0])
        if how == "pointer":
            ctypes.string_at(hidden.data_ptr(), 4)
        return hidden.mean()

    return _mlp(), torch.randn(2, WIDTH), loss_fn


def reads_ids(kept):
    def loss_fn(model, batch):
        assert batch["lengths"].tolist() == [kept] * 4
        mask = torch.arange(2048, device=DEVICE) < batch["lengths"][:, None]
        return model(batch["x"][mask]).mean()

    return _mlp(), {"x": torch.randn(4, 2048, WIDTH), "lengths": torch.full((4,), kept)}, loss_fn


class _Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 4)
        self.experts = nn.ModuleList(_mlp() for _ in range(4))

    def forward(self, tokens):
        shares, chosen = self.router(tokens).softmax(-1).topk(2)
        result = torch.zeros_like(tokens)
        for index, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == index)
            assert len(rows) == len(tokens) // 2
            result.index_add_(0, rows, expert(tokens[rows]) * shares[rows, slots, None])
        return result


def mixture(batch=512):
    return _Mixture(), torch.randn(batch, WIDTH), _mean


def hoards(batch=4096):
    outputs = []

    def loss_fn(model, inputs):
        hidden = model(inputs)
        outputs.append(hidden.detach())
        return hidden.mean()

    return _mlp(), torch.randn(batch, WIDTH), loss_fn


def without_batch():
    return plain()


def common(case, batch=4096, device=None):
    model, inputs, loss_fn = plain(batch)
    if case == "mse":
        return model, inputs, lambda m, x: nn.functional.mse_loss(m(x), x)
    if case == "offload":

        def loss_fn(model, inputs):
            with torch.autograd.graph.save_on_cpu(pin_memory=True):
                return _mean(model, inputs)

    if case == "teacher":
        teacher = _mlp().to(device).requires_grad_(False)
        return model, inputs, lambda m, x: _mean(m, teacher(x))
    if case == "lazy":
        return nn.Sequential(nn.LazyLinear(WIDTH), nn.GELU(), nn.LazyLinear(WIDTH)), inputs, loss_fn
    if case == "noise":
        generator = torch.Generator(device=device)
        return model, inputs, lambda m, x: _mean(m, torch.randn(x.shape, device=device, generator=generator))
    if case == "sampling":
        return model, inputs, lambda m, x: torch.distributions.Normal(m(x), 1).rsample().mean()
    if case == "causal":
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 8, batch_first=True), 1)
        mask = nn.Transformer.generate_square_subsequent_mask(batch // 8, device=device)
        return encoder, inputs.view(8, -1, WIDTH), lambda m, x: m(x, mask=mask).mean()
    if case == "packed":

        def loss_fn(model, inputs):
            return model(nn.utils.rnn.pack_padded_sequence(inputs, [9, 4]))[0].data.mean()

        return nn.GRU(WIDTH, 8), torch.randn(10, 2, WIDTH), loss_fn
    if case == "skips":
        return model, inputs, lambda m, x: _mean(m if torch.rand([]) < 0.5 else m[0], x)
    if case == "stream":
        torch.cuda.Stream()
    return model, inputs, loss_fn


def normalised(batch=64):
    model = nn.Sequential(nn.Linear(1, 2**20), nn.BatchNorm1d(2**20), nn.Tanh())
    return model, torch.randn(batch, 1), _mean


def limited(batch=2):
    assert batch < 10, "the data set is too small"
    return plain(batch)


def logs(then):
    history = []

    def loss_fn(model, inputs):
        loss = _mean(model, inputs)
        history.append(loss.item())
        mean = sum(history) / len(history)
        print(f"{mean:.3f}")
        if (then == "compare" and mean > 10) or (then == "isnan" and math.isnan(mean)):
            return 0 * loss
        return loss / mean if then == "scale" else loss

    return *plain(2)[:2], loss_fn


def compiles(what):
    model, inputs, _ = plain(2)
    compiled = torch.compile(backend="eager")(_mean)
    return (
        torch.compile(model, backend="eager") if what == "module" else model,
        inputs,
        compiled if what == "function" else _mean,
    )


def doubtful(case, batch=2**15):
    if case == "recurrent":
        return nn.GRU(WIDTH, WIDTH), torch.randn(2, batch, WIDTH), lambda m, x: m(x)[0].mean()
    return *plain(batch)[:2], lambda m, x: _mean(m, x[: random.randint(batch // 8, batch)])


class Opaque(torch.Tensor):
    """Holds floats in one byte each, as FP8 training does."""

    def __new__(cls, codes):
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, codes.shape, dtype=torch.float32, device=codes.device
        )
        wrapper.codes = codes
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is torch.ops.aten.detach.default:
            return cls(args[0].codes)
        return func(*(x.codes.t().contiguous().t().to(x.dtype) if isinstance(x, cls) else x for x in args))


class Bytes(Opaque):
    def __tensor_flatten__(self):
        return ["codes"], None


def subclassed(kind):
    def loss_fn(model, inputs):
        hidden = model(inputs)
        gate = hidden.detach().neg()
        return (hidden * (gate if kind == "plain" else globals()[kind](gate.to(torch.int8)))).mean()

    return *plain()[:2], loss_fn


def with_teacher(mode):
    def loss_fn(model, inputs):
        with getattr(torch, mode)():
            heads = inputs.view(1, -1, 16, 64).transpose(1, 2).contiguous()
            nn.functional.scaled_dot_product_attention(heads, heads, heads).float()
        return _mean(model, inputs[:1])

    return *plain(2**15)[:2], loss_fn


def wide_result():
    def loss_fn(model, inputs):
        first = torch.mm(inputs, model[0].weight, out_dtype=torch.float32)
        with torch.no_grad():  # as Liger sums its head's gradient
            total = torch.zeros_like(first)
            torch.addmm(total, inputs, model[0].weight, out_dtype=torch.float32, out=total)
        return torch.addmm(first, inputs, model[2].weight, out_dtype=torch.float32).mean()

    return *plain()[:2], loss_fn
