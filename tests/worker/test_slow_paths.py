import importlib.util

import pytest
from helpers import config_file

from stepbench.results.row import Row
from stepbench.worker.slow_paths import note_slow_paths

LINEAR_ATTENTION = {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "num_hidden_layers": 4,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "vocab_size": 100,
}


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("fla") is not None, reason="the kernels are installed")
def test_linear_attention_without_its_kernels_is_named(run, estimate, tmp_path):
    path = config_file(tmp_path, **LINEAR_ATTENTION)
    for command in (run, estimate):
        (row,) = command(path, batch=1, seq=8).rows
        (warning,) = [text for text in row.warnings if "flash-linear-attention" in text]
        assert "slow reference implementation" in warning


def test_other_slow_paths_are_quoted_once():
    row = Row(id="a", model="a", variant={})
    warned = ["`x` is deprecated.", "No /home/me/scan.so\nFalling back to the sequential implementation."]
    for _ in range(2):
        note_slow_paths(row, warned)
    assert row.warnings == [
        "a library took a slow path: No /home/me/scan.so Falling back to the sequential implementation."
    ]
