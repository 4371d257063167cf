"""The part of a training script that defines train_step(batch)."""

from collections.abc import Iterator

from stepbench.axes import compile
from stepbench.axes.precision import PRECISIONS
from stepbench.core.results import Row, Variant
from stepbench.study.tuning.source import call, with_kernels, within

_EACH_MICRO_BATCH = "for part in range({}):  # this repeats one micro-batch: give each part its own"


def step_lines(row: Row, kind: str) -> Iterator[str]:
    variant, mode = row.variant, row.variant["compile"]
    if _scales(variant):
        yield f"scaler = torch.amp.GradScaler({kind!r})"
    if mode in ("step", "cudagraph"):
        yield from _compiled_step(row)
    elif mode == "fx":
        yield "\n\n" + within("def whole_step(model, optimizer, batch):", *_plain_step(variant, kind))
        keywords = {"step_fn": "whole_step"}
        keywords |= (
            {} if variant["memory_budget"] == "off" else {"memory_budget": f"{variant['memory_budget']:_}"}
        )
        traced = call("train_step = stepbench.trace_step", ["model", "optimizer", "batch"], keywords)
        yield "\n\n" + with_kernels(variant["attention"], traced)
    else:
        if mode not in ("off", "blocks"):
            yield f"model = torch.compile(model, mode={mode!r}{', fullgraph=True' * variant['fullgraph']})"
        yield "\n\n" + within("def train_step(batch):", *_plain_step(variant, kind))


def _scales(variant: Variant) -> bool:
    return bool(variant["precision"] == "fp16-mixed")


def _compiled_step(row: Row) -> Iterator[str]:
    variant = row.variant
    parts, narrow = variant["accumulate"], PRECISIONS[variant["precision"]].autocast
    keywords = {
        "loss_fn": "loss_fn",
        "autocast": narrow and f"torch.{narrow}",
        "scaler": _scales(variant) and "scaler",
        "max_grad_norm": variant["clip"] != "off" and repr(variant["clip"]),
        "accumulate": parts > 1 and repr(parts),
        "without": variant["compile"] == "cudagraph" and repr(row.observed["not_asked_for"]),
    }
    name = "micro_step" if parts > 1 else "train_step"
    given = {key: value for key, value in keywords.items() if value}
    yield call(f"{name} = stepbench.compile_step", ["model", "optimizer"], given)
    if parts > 1:
        passes = within(_EACH_MICRO_BATCH.format(parts), "loss = micro_step(batch)")
        yield "\n\n" + within("def train_step(batch):", passes, "return loss")


def _plain_step(variant: Variant, kind: str) -> Iterator[str]:
    parts = variant["accumulate"]
    yield within(_EACH_MICRO_BATCH.format(parts) if parts > 1 else None, *_passes(variant, kind))
    if variant["clip"] != "off":
        yield from ["scaler.unscale_(optimizer)"] * _scales(variant)
        yield f"torch.nn.utils.clip_grad_norm_(weights, {variant['clip']!r})"
    yield from ("scaler.step(optimizer)", "scaler.update()") if _scales(variant) else ["optimizer.step()"]
    yield from ("optimizer.zero_grad()", "return loss.detach()")


def _passes(variant: Variant, kind: str) -> Iterator[str]:
    parts, narrow = variant["accumulate"], PRECISIONS[variant["precision"]].autocast
    if replays := kind == "cuda" and compile.asks_for_cuda_graphs(variant["compile"]):
        yield "torch.compiler.cudagraph_mark_step_begin()"
    yield within(narrow and f"with torch.autocast({kind!r}, torch.{narrow}):", "loss = loss_fn(model, batch)")
    share = f"loss / {parts}" if parts > 1 else "loss"
    scaled = f"scaler.scale({share})" if _scales(variant) else f"({share})" if parts > 1 else share
    yield f"{scaled}.backward()"
    if replays and parts > 1:
        copying = within(
            "for weight in weights:",
            "weight.grad = weight.grad if weight.grad is None else weight.grad.clone()",
        )
        yield within("if part == 0:  # the next replay would overwrite the gradients", copying)
