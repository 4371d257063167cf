"""How long `boost`'s own Python takes in each pass, for the estimate of a boosted script. It needs no GPU.

python benchmarks/boost_host.py

The models are deep and very narrow, and a graph's replay does nothing. Times are the least of many, in
calibration loops. The fit gives the constants of worker/steps/simulated_passes.py.
"""

import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import peft
import torch
import transformers
from common import table

import stepbench
from stepbench.meters.cpu_calibration import calibration_ms
from stepbench.runtime import cuda

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from simulated_gpu import SimulatedGpu

# The layers, and whether the model has LoRA and its batch has padding.
CASES = [(2, False, False), (2, False, True), (24, False, False), (24, False, True), (12, True, True)]
UNTIMED, TIMED = 60, 100  # boost first compares its steps with more that run as written


class IdleGpu(SimulatedGpu):
    def capture_parts(self, work):
        return [lambda: None], work(lambda: None)


def measure(layers, has_lora, has_padding):
    """Return the model's modules and parameters, and the calibration loops that a pass takes."""
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=layers, use_cache=False)
    model = transformers.LlamaForCausalLM(config).train()
    if has_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 0.0)
    ids, mask = torch.randint(64, (4, 16)), torch.ones(4, 16, dtype=torch.long)
    mask[1:, 9:] = not has_padding
    labels, ms, loop_ms = ids.masked_fill(mask == 0, -100), [], []
    with mock.patch.object(cuda, "open_gpu", IdleGpu), stepbench.boost(without="compile,head,update,overlap"):
        for _ in range(UNTIMED + TIMED):
            start = time.process_time()
            (model(input_ids=ids, attention_mask=mask, labels=labels).loss / 2).backward()
            ms.append(1000 * (time.process_time() - start))
            optimizer.step()
            optimizer.zero_grad()
            loop_ms += [] if len(ms) % 20 else [calibration_ms()]
    return len([*model.modules(), *model.parameters()]), min(ms[UNTIMED:]) / min(loop_ms)


if __name__ == "__main__":
    members, loops = zip(*(measure(*case) for case in CASES), strict=True)
    lines = [[*map(str, (*case, n)), f"{t:.2f}"] for case, n, t in zip(CASES, members, loops, strict=True)]
    table(["layers", "LoRA", "padding", "modules and parameters", "loops"], lines)
    terms = [[1, case[2], count] for case, count in zip(CASES, members, strict=True)]
    fixed, unpad, member = np.linalg.lstsq(np.array(terms, float), loops)[0]
    print(f"\nA pass takes {fixed:.2f} loops, {unpad:.2f} more with unpad, and {member:.4f} for each member.")
