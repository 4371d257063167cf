"""A model's linear layers, and which of them may run in fewer bits."""

from collections import Counter

from torch import nn

from stepbench.introspection.structure import repeated_blocks

_MOST_NAMED = 3


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_transposed(module)


def is_transposed(module: nn.Module) -> bool:
    """Whether the module is GPT-2's Conv1D, a linear layer with a weight of shape (in, out)."""
    return type(module).__name__ == "Conv1D"


def plain_linears(model: nn.Module) -> dict[str, nn.Module]:
    """Return the linear layers that can be replaced, by name. A subclass may compute something else."""
    found = (item for item in model.named_modules() if type(item[1]) is nn.Linear or is_transposed(item[1]))
    return {name: module for name, module in found if name}


def hidden_linears(model: nn.Module) -> dict[str, nn.Module]:
    """Return `plain_linears` without the head, the layers with tied weights, and LoRA's adapters.

    The head is the output embedding, and whatever holds the last matrix outside the repeated blocks.
    """
    params = [param for _, param in model.named_parameters(remove_duplicate=False)]
    holders = Counter(params)
    in_blocks = {param for block in repeated_blocks(model) for param in block.parameters()}
    matrices = [param for param in params if param.ndim > 1]
    last = set(([param for param in matrices if param not in in_blocks] or matrices)[-1:])
    head = getattr(model, "get_output_embeddings", lambda: None)()
    return {
        name: module
        for name, module in plain_linears(model).items()
        if module is not head
        and ".lora_" not in name
        and all(holders[param] == 1 and param not in last for param in module.parameters())
    }


def unconverted_linears(model: nn.Module) -> list[str]:
    """Return the names of the first few linear layers that are neither in 4 bits nor in FP8."""
    return list(plain_linears(model))[:_MOST_NAMED]
