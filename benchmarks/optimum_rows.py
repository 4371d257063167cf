"""The rows of peers.py in optimum-benchmark. It runs in that tool's own environment.

python benchmarks/optimum_rows.py MODEL_FOLDER QUESTION_JSON OUT_JSON
"""

import json
import sys
from pathlib import Path

from optimum_benchmark import Benchmark, BenchmarkConfig, ProcessConfig, PyTorchConfig, TrainingConfig


def measure(model, question, seq, attention):
    backend = PyTorchConfig(
        model=model,
        task="text-generation",
        library="transformers",
        device="cpu",
        attn_implementation=attention,
    )
    scenario = TrainingConfig(
        max_steps=question["warmup"] + question["steps"],
        warmup_steps=question["warmup"],
        dataset_shapes={"sequence_length": seq},
        # stepbench's step: fused AdamW, and no clipping
        training_arguments={
            "per_device_train_batch_size": question["batch"],
            "optim": "adamw_torch_fused",
            "max_grad_norm": 0,
        },
        memory=True,
    )
    config = BenchmarkConfig(name="peer", backend=backend, scenario=scenario, launcher=ProcessConfig())
    report = Benchmark.launch(config).train
    return {"step_ms": report.latency.p50 * 1000, "process_mb": report.memory.max_ram}


if __name__ == "__main__":
    model, question, out = sys.argv[1], json.loads(sys.argv[2]), Path(sys.argv[3])
    rows = [
        measure(model, question, seq, kernel) for seq in question["seq"] for kernel in question["attention"]
    ]
    out.write_text(json.dumps(rows))
