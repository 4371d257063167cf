import math

import pytest
import transformers
from helpers import config_file

from stepbench import UsageError
from stepbench.core.model_spec import parse_model
from stepbench.workloads.hf import config as configs


def loaded(path):
    return configs.load(parse_model(str(path)), {}, trust_remote_code=False)


def test_infinity_is_read_as_transformers_saves_it(tmp_path):
    transformers.Mamba2Config().save_pretrained(tmp_path)
    assert list(loaded(tmp_path).time_step_limit) == [0, math.inf]


def test_a_misspelt_key_is_named_and_an_old_one_is_not(estimate, tmp_path):
    old = {"rope_theta": 1e4, "rope_scaling": None, "sep_token_id": 3, "_name_or_path": "a", "n_ctx": 8}
    path = config_file(
        tmp_path, model_type="llama", vocab_szie=100, architectures=["LlamaForCausalLM"], **old
    )
    (row,) = estimate(path, batch=1, seq=8).rows
    assert row.warnings == [
        "its config has 'vocab_szie', which LlamaConfig lacks. Did you mean 'vocab_size'?"
    ]


def test_a_config_beyond_the_limits_or_cut_short_says_so(tmp_path):
    path = config_file(tmp_path, model_type="llava", text_config={"num_hidden_layers": 10**9})
    with pytest.raises(UsageError, match="the limit is 2,000"):
        loaded(path)
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(UsageError, match="is cut short"):
        loaded(path)
    with path.open("wb") as weights:
        weights.truncate(10**10)
    with pytest.raises(UsageError, match="limit for such a file is 100 MB"):
        loaded(path)
