"""Calls that launch each type of memory-bound kernel. memory_bound.py times them, and simulates them."""

import torch
from torch.nn import functional

aten = torch.ops.aten
MATRICES = (512, 256), (2048, 768), (262144, 128), (32768, 384), (16384, 1024), (8192, 4096), (2048, 49152)
# The batch, the channels and the side.
IMAGES = (
    (8, 64, 28),
    (64, 32, 112),
    (96, 128, 56),
    (128, 256, 28),
    (64, 640, 14),
    (256, 1024, 7),
    (8, 320, 64),
)


def on_matrices(rows, columns, dtype, device):
    x, y = (torch.randn(rows, columns, dtype=dtype, device=device) for _ in range(2))
    row, heads = x[0].clone(), x.view(rows // 64, 64, columns // 64, 64)
    order, labels = torch.randperm(rows, device=device), torch.zeros(rows, dtype=torch.long, device=device)
    stats, mask = torch.ones(rows, 1, device=device), x > 0
    columns_in_order = torch.arange(columns, device=device).flip(0).expand(rows, -1)
    _, mean, rstd = aten.native_layer_norm(x, [columns], row, row, 1e-5)
    return {
        "add": lambda: x + y,
        "scale": lambda: x * 2,
        "fill": lambda: torch.zeros_like(x),
        "times a row": lambda: x * row,
        "times a column in fp32": lambda: x * stats,
        "cast": lambda: x.to(torch.bfloat16 if dtype == torch.float32 else torch.float32),
        "transpose": lambda: x.t().contiguous(),
        "swap heads": lambda: heads.transpose(1, 2).contiguous(),
        "negate a half": lambda: -heads[..., 32:],
        "join halves": lambda: torch.cat([heads[..., 32:], heads[..., :32]], -1),
        "cat": lambda: torch.cat([x, y], 1),
        "gelu": lambda: functional.gelu(x),
        "gelu backward": lambda: aten.gelu_backward(x, y),
        "silu backward": lambda: aten.silu_backward(x, y),
        "masked fill": lambda: x.masked_fill_(mask, 0),
        "dropout": lambda: aten.native_dropout(x, 0.1, True),
        "dropout backward": lambda: aten.native_dropout_backward(x, mask, 1.1),
        "sum of rows": lambda: x.sum(0),
        "sum of columns": lambda: x.sum(1),
        "max": lambda: x.max(),
        "index": lambda: x[order],
        "gather": lambda: x.gather(1, columns_in_order),
        "roll": lambda: heads.roll(3, 1),
        "index add": lambda: x.index_add_(0, order, y),
        "index backward": lambda: x.index_put_((order,), y, accumulate=True),
        "topk": lambda: x[:, :64].topk(8),
        "softmax": lambda: x.softmax(1),
        "log softmax": lambda: x.log_softmax(1),
        "log softmax backward": lambda: aten._log_softmax_backward_data(x, y, 1, dtype),
        "softmax backward": lambda: aten._softmax_backward_data(x, y, 1, dtype),
        "layer norm": lambda: functional.layer_norm(x, [columns], row, row),
        "layer norm backward": lambda: aten.native_layer_norm_backward(
            y, x, [columns], mean, rstd, row, row, [True] * 3
        ),
        "embedding backward": lambda: aten.embedding_dense_backward(x, order, rows, -1, False),
        "nll loss": lambda: functional.nll_loss(x, labels),
    }


def on_images(batch, channels, side, is_channels_last, dtype, device):
    layout = torch.channels_last if is_channels_last else torch.contiguous_format
    x, y = (
        torch.randn(batch, channels, side, side, dtype=dtype, device=device).contiguous(memory_format=layout)
        for _ in range(2)
    )
    ones, scale = torch.ones(channels, device=device), torch.ones(channels, dtype=dtype, device=device)
    window = [3, 3], [2, 2], [1, 1]
    pooled, indices = aten.max_pool2d_with_indices(x, *window)
    plain, sizes = x.contiguous(), (batch, channels, side * side, 32)
    _, mean, rstd = aten.native_group_norm(plain, scale, scale, *sizes, 1e-5)
    trained = [tensor.clone().requires_grad_() for tensor in (x, ones, ones)]

    def batch_norm():
        return functional.batch_norm(trained[0], None, None, *trained[1:], training=True)

    normed = batch_norm()
    return {
        "batch norm": batch_norm,
        "batch norm backward": lambda: torch.autograd.grad(normed, trained, y, retain_graph=True),
        "group norm": lambda: aten.native_group_norm(plain, scale, scale, *sizes, 1e-5),
        "group norm backward": lambda: aten.native_group_norm_backward(
            plain, plain, mean, rstd, scale, *sizes, [True] * 3
        ),
        "max pool": lambda: aten.max_pool2d_with_indices(x, *window),
        "max pool backward": lambda: aten.max_pool2d_with_indices_backward(
            pooled, x, *window, [1, 1], False, indices
        ),
        "mean pool": lambda: functional.avg_pool2d(x, *window),
        "mean pool backward": lambda: aten.avg_pool2d_backward(pooled, x, *window, False, True, None),
        "mean of pixels": lambda: x.mean((2, 3)),
        "sum for a bias": lambda: x.sum((0, 2, 3)),
        "add a bias": lambda: x.add_(scale.view(-1, 1, 1)),
    }


def on_parameters(count, dtype, device):
    import bitsandbytes

    weight = torch.nn.Parameter(torch.randn(count, dtype=dtype, device=device))
    weight.grad = torch.randn_like(weight)
    optimizer = bitsandbytes.optim.AdamW8bit([weight])
    optimizer.step()
    return {"8-bit AdamW": optimizer.step}


def cases(is_tiny):
    """Yield the name of a function above, and its arguments but the device. The dtype is by name."""
    for dtype in ("bfloat16", "float32"):
        for shape in [(128, 64)] if is_tiny else MATRICES:
            yield "on_matrices", *shape, dtype
        for shape in [(2, 32, 8)] if is_tiny else IMAGES:
            for is_channels_last in (False, True):
                yield "on_images", *shape, is_channels_last, dtype
        for count in [2**13] if is_tiny else (2**18, 2**22, 2**26):
            yield "on_parameters", count, dtype
    for shape in [] if is_tiny else IMAGES:
        yield "on_images", *shape, False, "float16"


def calls(case, device):
    """Return the case's calls by name."""
    function, *sizes, dtype = case
    return globals()[function](*sizes, getattr(torch, dtype), device)
