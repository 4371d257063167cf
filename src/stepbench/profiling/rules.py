"""The diagnosis: what limits the step, and then each fault that has a known remedy."""

import collections
import re

from stepbench.axes import attention
from stepbench.core.numbers import figure, round_up
from stepbench.core.profiled import Diagnosis
from stepbench.profiling.bounds import bound
from stepbench.profiling.case import Case
from stepbench.profiling.work import Work, total_ms

# Shares of the time below which a fault is not worth a mention.
_OPTIMIZER, _FP32, _MISALIGNED = 0.02, 0.1, 0.05
_FEWEST_SCORES = 16  # in a row and a column
_MANY_WAITS = 4  # libraries check a mask or the gradients once a step, which costs little
_ALIGNED_BYTES, _PADDED_TO = 16, 64
_WITHOUT_TENSOR_CORES = re.compile(r"(sgemm|scudnn|f32f32_f32f32|ffma)(?!.*(bfloat16|half))")


def diagnose(case: Case) -> list[Diagnosis]:
    rules = (bound, _waits, _graph_breaks, _math_attention, _fp32_products, _misaligned, _unfused_optimizer)
    return [found for rule in rules if (found := rule(case))]


def _waits(case: Case) -> Diagnosis | None:
    waits = case.profile.synchronisations
    calls = sum(one.calls for one in waits)
    first = next((one for one in waits if one.in_own_code), waits[0] if calls >= _MANY_WAITS else None)
    if not first:
        return None
    effect = "makes the host wait for the GPU" if case.on_gpu else "would make the host wait for a GPU"
    return Diagnosis(
        rule="synchronisation",
        finding=f"The step {effect}, as .item() and copies from the host do, which also rules out a CUDA "
        "graph. Keep such values in tensors on the device. The command works once no wait is left.",
        evidence=f"{first.line} does so"
        + (f", in `{first.code}`" if first.code else "")
        + f". In all: {calls} a step.",
        command=case.beside_next_compile("cudagraph", "step")
        if case.on_gpu
        else case.command(compile=("off", "default"), fullgraph=True),
    )


def _graph_breaks(case: Case) -> Diagnosis | None:
    compilation = case.row.compilation
    if not compilation or not compilation.graph_breaks:
        return None
    breaks, mode = compilation.graph_breaks, case.row.variant["compile"]
    reasons = "; ".join(case.row.observed.get("graph_break_reasons", [])[:2])
    return Diagnosis(
        rule="graph breaks",
        finding="The compiler splits the model, and fuses nothing across a split. The command names "
        "the first, and times the whole graph once none is left.",
        evidence=f"{breaks} graph break{'s' * (breaks != 1)}: {reasons.rstrip('.')}.",
        command=case.command(compile=("off", "default" if mode == "off" else mode), fullgraph=True),
    )


def _math_attention(case: Case) -> Diagnosis | None:
    variant, kernel = case.row.variant, case.row.observed.get("attention_kernel") or ""
    if "math" in kernel:
        ms = case.of_kinds("attention")  # a compiler takes it apart
        evidence = "SDPA ran its math kernel" + (f", which takes {case.spent(ms)}." if ms else ".")
        if attention.allowed_kernels(variant["attention"]):
            command = case.beside("attention", "sdpa")
        elif case.has_tensor_cores and variant["precision"] in ("fp32", "tf32"):
            command = case.beside("precision", "bf16-mixed")
        else:
            evidence += " If the fused kernel cannot run, the command says why."
            command = case.command(attention=("sdpa:math", "sdpa:flash"))
    elif kernel == "eager":
        evidence, command = "The model's attention is eager.", case.beside("attention", "sdpa")
    elif not kernel and (shape := _attention_scores(case.traced.work)):
        evidence = (
            f"A softmax runs over scores of {'×'.join(map(str, shape))}. Call scaled_dot_product_attention."
        )
        command = case.beside_next_compile("default")
    else:
        return None
    return Diagnosis(
        rule="math attention",
        finding="Attention writes its whole matrix of scores to memory, which a fused kernel never does.",
        evidence=evidence,
        command=command,
    )


def _attention_scores(work: list[Work]) -> list[int] | None:
    """The shape of a softmax over what the latest product, a batched one, has made."""
    made = None
    for one in work:
        operator = one.operator
        if operator and (product := one.product):
            made = [product.m, product.n] if operator.name in ("aten::bmm", "aten::baddbmm") else None
        elif operator and made and operator.name == "aten::_softmax" and min(made) >= _FEWEST_SCORES:
            shape: list[int] = operator.args["Input Dims"][0]
            if shape[-2:] == made:
                return shape
    return None


def _fp32_products(case: Case) -> Diagnosis | None:
    precision = case.row.variant["precision"]
    ms = case.ms(lambda one: _WITHOUT_TENSOR_CORES.search(one.name))
    if not case.has_tensor_cores or precision == "tf32" or case.share(ms) < _FP32:
        return None
    return Diagnosis(
        rule="fp32 products",
        finding="Products in fp32 leave the tensor cores idle. TF32 and bf16 use them, and round more.",
        evidence=f"Such kernels take {case.spent(ms)}.",
        command=case.beside("precision", *(["tf32"] if precision == "fp32" else []), "bf16-mixed"),
    )


def _misaligned(case: Case) -> Diagnosis | None:
    """It matters only to tensor cores."""
    by_size = collections.defaultdict(list)
    for work in case.traced.work if case.on_gpu else ():
        if (product := work.product) and not _WITHOUT_TENSOR_CORES.search(work.name):
            odd = [
                size for size in product.pitches if size > 1 and size * product.item_bytes % _ALIGNED_BYTES
            ]
            by_size[max(odd, default=0)].append(work)
    size = max(filter(None, by_size), key=lambda size: total_ms(by_size[size]), default=0)
    if not size or case.share(ms := total_ms(by_size[size])) < _MISALIGNED:
        return None
    padded, variant = round_up(size, _PADDED_TO), case.row.variant
    if key := next((key for key, value in case.sizes.items() if value == size), None):
        command = case.command(set={**variant["set"], key: (size, padded)})
    elif size == variant["seq"]:
        command = case.beside("seq", padded)
    else:
        command = case.beside_next_compile("default")  # which pads
    return Diagnosis(
        rule="misaligned sizes",
        finding=f"A matrix's rows are no multiple of {_ALIGNED_BYTES} bytes, so its products use slow "
        f"kernels. Pad {size} to {padded}.",
        evidence=f"Products with the size {size} take {case.spent(ms)}.",
        command=command,
    )


def _unfused_optimizer(case: Case) -> Diagnosis | None:
    variant, timing = case.row.variant, case.row.optimizer_ms
    impl = variant["optimizer_impl"]
    if impl not in ("loop", "foreach") or not timing or timing.median < _OPTIMIZER * case.step_ms:
        return None
    better = "fused" if "fused" in case.optimizer_impls else "compiled"
    if better not in case.optimizer_impls:
        return None
    return Diagnosis(
        rule="unfused optimizer",
        finding=f"The {impl} optimizer passes over the weights many times, and a {better} one once.",
        evidence=f"It takes {figure(timing.median)} ms, {timing.median / case.step_ms:.0%} of the step."
        + " The command has default hyperparameters in place of yours."
        * ("own_optimizer" in case.row.observed),
        command=case.command(optimizer=variant["optimizer"], optimizer_impl=(impl, better)),
    )
