"""A training loop as people write one, with nothing from stepbench: the yardstick of accuracy.py."""

import time

import peft
import torch
import transformers
import transformers.modeling_utils

WARMUP = 4


def step_ms(case, steps, with_busy_share):
    """The mean of back-to-back steps by the wall clock, and the share of it that the GPU is busy."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**case["config"], use_cache=False)
    head = (
        transformers.AutoModelForMaskedLM
        if config.model_type == "bert"
        else transformers.AutoModelForCausalLM
    )
    dtype = torch.bfloat16 if case["precision"] == "bf16-true" else torch.float32
    with torch.device("cuda"):
        model = head.from_config(config, dtype=dtype, attn_implementation=case["attention"]).train()
    if "lora" in case:
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=case["lora"], target_modules=["q_proj", "v_proj"])
        )
    if "train_only" in case:
        for name, weight in model.named_parameters():
            weight.requires_grad_(any(part in name for part in case["train_only"]))
    if case.get("checkpointing"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=1e-5, **{case["impl"]: True})
    ids = torch.randint(config.vocab_size, (case["batch"], case["seq"]), device="cuda")

    def train(count):
        for _ in range(count):
            with torch.autocast("cuda", torch.bfloat16, enabled=case["precision"] == "bf16-mixed"):
                loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()

    train(WARMUP)
    start = time.perf_counter()
    train(steps)
    elapsed_ms = (time.perf_counter() - start) * 1000 / steps
    if not with_busy_share:
        return elapsed_ms, None
    with torch.autograd.profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True) as run:
        train(1)
    on_gpu = [event for event in run.kineto_results.events() if event.device_type().name == "CUDA"]
    return elapsed_ms, sum(event.duration_ns() for event in on_gpu) / 1e6 / elapsed_ms
