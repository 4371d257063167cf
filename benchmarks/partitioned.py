"""A language model under torch.compile's own budget for activations, for budgets.py."""

import torch
import transformers

from stepbench.core.presets import PRESETS


def build(device, batch, seq, preset, share, layers=None):
    torch._functorch.config.activation_memory_budget = share
    chosen = PRESETS[preset]
    fields = {**chosen.config, **({"num_hidden_layers": layers} if layers else {})}
    config = transformers.AutoConfig.for_model(chosen.model_type, **fields, use_cache=False)
    with device:
        model = getattr(transformers, chosen.architecture)._from_config(config)
    ids = torch.randint(config.vocab_size, (batch, seq))
    return model, {"input_ids": ids, "labels": ids}, lambda model, inputs: model(**inputs).loss
