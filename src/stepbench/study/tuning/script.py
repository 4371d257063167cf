"""A set-up as a training script."""

from collections.abc import Iterator
from pathlib import Path

from stepbench.axes import attention
from stepbench.core.model_spec import ModelSpec
from stepbench.core.results import Row
from stepbench.core.settings import Settings
from stepbench.core.tuned import is_unchecked
from stepbench.study.tuning.script_step import step_lines
from stepbench.study.tuning.source import call, identifier, literals, with_kernels, within

_SHAPE = ("batch", "seq", "image_size", "audio_seconds", "padding")
_LEAST_WARMUP = 3


def training_script(
    row: Row, spec: ModelSpec, settings: Settings, allocator_bytes: int | None = None, proven: bool = True
) -> str:
    kind = "cpu" if settings.device == "cpu" else "cuda"
    lines = [
        '"""The set-up that `stepbench tune` chose. Its argument is the number of steps to time."""\n',
        *["# It is the best so far, and not yet proven.\n"] * (not proven),
        *["# Its mathematics is not checked.\n"] * is_unchecked(row),
        *_imports(row),
        *_surroundings(row, spec, settings.device, allocator_bytes),
        *_model(row, spec, settings),
        *_adapt(row),
        *_optimizer(row),
        *step_lines(row, kind),
        *_timed_loop(row, kind),
    ]
    return "\n".join(lines) + "\n"


def _wraps_blocks(row: Row) -> bool:
    return row.variant["checkpointing"] == "on" and "checkpointed" not in row.observed


def _imports(row: Row) -> Iterator[str]:
    yield from ["import functools"] * _wraps_blocks(row)
    yield "import sys\nimport time\n"
    yield from ["import apex.optimizers"] * (row.variant["optimizer_impl"] == "apex")
    yield "import torch"
    if attention.allowed_kernels(row.variant["attention"]):
        yield "from torch.nn.attention import SDPBackend, sdpa_kernel"
    yield from ["from torch.utils.checkpoint import checkpoint"] * _wraps_blocks(row)
    yield "\nimport stepbench\n"


def _surroundings(row: Row, spec: ModelSpec, device: str, allocator_bytes: int | None) -> Iterator[str]:
    if spec.kind == "function" and not spec.location.endswith(".py"):
        yield f"sys.path.append({str(Path.cwd())!r})"
    if device == "cpu":
        return
    if device != "cuda:0":
        yield f"torch.cuda.set_device({device!r})"
    if allocator_bytes:
        share = f"min(1.0, {allocator_bytes:_} / torch.cuda.mem_get_info()[1])"
        yield f"torch.cuda.set_per_process_memory_fraction({share})  # the cap"
    allowed = row.variant["precision"] == "tf32"
    yield f"torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = {allowed}\n"


def _model(row: Row, spec: ModelSpec, settings: Settings) -> Iterator[str]:
    variant, usual = row.variant, Settings()
    options = {name: variant[name] for name in _SHAPE} | {
        "precision": variant["precision"],
        "attention": attention.implementation(variant["attention"]),
        "train": None if variant["train"] == "all" else variant["train"],
        "set": variant["set"] or None,
        "device": settings.device,
    }
    for name in ("seed", "weights", "trust_remote_code"):
        options[name] = None if getattr(settings, name) == getattr(usual, name) else getattr(settings, name)
    is_path = spec.kind in ("function", "folder", "config")  # in full, so that it runs from any folder
    name = ":".join(filter(None, [spec.location, spec.function])) if is_path else spec.name
    yield "# Put your own model, batch and loss_fn(model, batch) here."
    given = literals({key: value for key, value in options.items() if value is not None})
    own = "optimizer" if row.observed.get("own_optimizer") else "_"
    yield call(f"model, batch, loss_fn, {own} = stepbench.build", [repr(name)], given) + "\n"


def _adapt(row: Row) -> Iterator[str]:
    if switched := row.observed.get("checkpointed"):
        for name in switched["models"]:
            part = f"model.get_submodule({name!r})" if name else "model"
            yield f"{part}.{identifier(switched['switch'])}({{'use_reentrant': False}})"
            yield f"{part}.disable_input_require_grads()  # only the reentrant kind needs them"
    if blocks := row.observed.get("blocks"):
        yield f"parents = map(model.get_submodule, {blocks['parents']!r})"
        wraps = ["functools.partial(checkpoint, block.forward, use_reentrant=False)"] * _wraps_blocks(row)
        if row.variant["compile"] == "blocks":
            wraps.append(f"torch.compile(block.forward{', fullgraph=True' * row.variant['fullgraph']})")
        changes = (f"block.forward = {wrap}" for wrap in wraps)
        chosen = within(f"if type(block).__name__ in {blocks['classes']!r}:", *changes)
        yield within("for block in (child for parent in parents for child in parent.children()):", chosen)


def _optimizer(row: Row) -> Iterator[str]:
    owners = "torch.nn.ModuleList([model, loss_fn])" if row.observed.get("loss_is_a_module") else "model"
    yield f"weights = [weight for weight in {owners}.parameters() if weight.requires_grad]"
    if not (made := row.observed.get("optimizer_call")):
        return
    values = made["keywords"].items()
    keywords = literals({key: tuple(value) if isinstance(value, list) else value for key, value in values})
    if (is_compiled := row.variant["optimizer_impl"] == "compiled") and "lr" in keywords:
        keywords["lr"] = f"torch.tensor({keywords['lr']}, device=weights[0].device)"
    package = "apex.optimizers" if row.variant["optimizer_impl"] == "apex" else "torch.optim"
    yield call(f"optimizer = {package}.{identifier(made['class'].rpartition('.')[2])}", ["weights"], keywords)
    yield from ["optimizer.step = torch.compile(optimizer.step)"] * is_compiled


def _timed_loop(row: Row, kind: str) -> Iterator[str]:
    waits = ["torch.cuda.synchronize()"] * (kind == "cuda")
    yield "\n\n" + within("def seconds():", *waits, "return time.perf_counter()")
    yield "\n\nsteps = max(1, int(sys.argv[1])) if len(sys.argv) > 1 else 30"
    warmup = max(_LEAST_WARMUP, len(row.warmup_ms or ()))
    header = f"for number in range(-{warmup}, steps):  # the first calls warm up"
    loop = within(header, within("if number == 0:", "start = seconds()"), "loss = train_step(batch)")
    yield with_kernels(row.variant["attention"], loop)
    yield 'print(f"{(seconds() - start) * 1000 / steps:.3f} ms a step, loss {loss.item():.4f}")'
