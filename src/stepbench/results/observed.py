"""`Row.observed`: what really ran, as opposed to what the variant asked for."""

from typing import Annotated, Any

from pydantic import ConfigDict, ValidatorFunctionWrapHandler, WrapValidator, with_config
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12


@with_config(ConfigDict(extra="allow", strict=True, use_attribute_docstrings=True))
class Observed(TypedDict, total=False):
    """Facts about what really ran. A key is present only where it applies. A later release may add keys."""

    model_class: str
    task: str
    denoising: dict[str, Any]
    """For a diffusers model: `prediction_type`, `learned_variance`, one sample's `latents`, `num_frames`,
    `vae_scale_factor`, and `vae_assumed` where no config gave that factor."""
    inputs: dict[str, list[int]]
    """The shape of each tensor in the batch. With --lengths, or for a script, in the largest."""
    batches: int
    """With --lengths, the batches in a cycle. Each sample of a time is the mean over one cycle."""
    padding: float
    """The share of the batches' positions that are padding."""
    truncated: float
    """The share of the lengths that --seq cuts short."""
    largest_batch: list[int]
    """The rows and positions of the batch that the memory is for."""
    attention_kernel: str | None
    """The attention kernel that ran. `stepbench` is compile_step's own."""
    experts_implementation: str
    source_digest: str
    """A digest of the source files of the user's function."""
    source_files: dict[str, str]
    """The digest of each of those files."""
    loss_is_a_module: bool
    backend_flags: dict[str, Any]
    """The backend flags that the model's own code changed, by their names under `torch`."""
    computes_in: str
    """The dtype of most matmul FLOPs, where that is not the row's precision."""

    linears: int
    """With nf4 or FP8, the model's linear layers, without adapters."""
    unconverted_linears: list[str]
    """The first three of those that were not converted."""
    own_quantization: str
    """The 4-bit type, such as nf4, in which a function has quantized its model itself."""
    nf4_linears: int
    nf4_compute_dtype: str
    nf4_double_quant: bool
    fp8_linears: int
    fp8_pads: bool
    """Whether torchao pads the inner dimension of each matmul to a multiple of 16."""
    fp8_share: float
    """The share of the step's matmul FLOPs that are in FP8."""
    random_weights: bool
    """With nf4 or FP8, whether stepbench made the weights at random, which distorts the measured error."""
    liger_kernels: list[str]
    """The kernels of Liger that a forward pass called."""

    lora_targets: list[str]
    lora_within: list[str]
    """The stacks of layers that have adapters, if no adapter is outside them."""
    lora_all_linear: bool
    checkpointed: dict[str, Any]
    """The method that enabled checkpointing, and the models that it was called on."""
    blocks: dict[str, Any]
    """The parents and classes of the repeated blocks that were checkpointed or compiled."""

    optimizer_class: str
    optimizer_call: dict[str, Any]
    """The optimizer's class and keywords."""
    own_optimizer: bool
    """Whether the optimizer came with the model."""
    optimizer_parts: list[dict[str, Any]]
    """With Muon or several optimizers, each one's class, its tensors' count and size, and their names."""
    fp32_optimizer_state: list[str]
    """With 8-bit AdamW, the name patterns of the embeddings, whose state stays in 32 bits."""
    tensors: int
    """In `optim`, the number of parameters."""

    cuda_graphs: bool
    """Whether graph launches were seen."""
    compiled_blocks: int
    graph_break_reasons: list[str]
    techniques: list[str]
    """The techniques of compile_step that ran."""
    left_out: dict[str, str]
    """The techniques that were disabled, each with the reason."""
    not_asked_for: list[str]
    """The techniques that the row's --compile mode does not include."""
    graph_nodes: int
    update: str
    """How a traced step updates the parameters."""
    recomputed_nodes: int
    early_update: bool
    offloaded_bytes: int

    backend: str
    """The torch.distributed backend."""
    threads: int
    traced_rank: int
    find_unused_parameters: bool | None
    sharded_blocks: int
    gathered_as: str
    """The dtype in which FSDP gathers parameters."""
    norms_in_fp32: int
    built_on: str
    """The device on which the whole model was built, where one GPU cannot hold it."""

    estimated_as: dict[str, Any]
    """The axis values of the eager step that was estimated in this row's place."""
    stand_in_fits: str
    """Whether what was simulated fits the target GPU, where `estimated_as` or `doubts` withhold `fits`."""
    couples_samples: bool
    """Whether a sample's gradient depends on the rest of its batch, as with batch norm."""
    routing: str
    """`even` where an estimate assumes a balanced router."""
    nccl_allowance_bytes: int
    simulated_updates: int
    """In an estimate of a script, the optimizer steps that ran."""
    micro_batches: int
    """The backward passes in one of them."""
    evaluated: bool
    """Whether the script's evaluation ran, and so counts in the peak."""
    scans: list[dict[str, Any]]
    """For each of the script's data loaders, what was scanned and the largest batch that was found."""
    steady_memory: dict[str, Any]
    """For a compiled or boosted script, the `peak_bytes` and `reserved_bytes` of its later updates alone."""
    untried_remedies: list[str]
    """Why some of an estimate's remedies could not be tried."""
    untimed: str
    """Why an estimate has no predicted time."""
    doubts: list[str]
    """What the script's real run may need beyond the estimate. With any, `fits` is never yes."""

    rank: int
    host: str
    optimizers: list[str]
    """In `watch`, the classes of the script's optimizers."""
    precision: str
    """For a script, the precision that its first step was seen to run in."""
    devices: list[str]
    """In `watch`, the devices that hold trained parameters."""


def _validate_and_keep(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Validate the dict, but return a copy of the original. Any value may be null.

    Pydantic's own result would reorder the keys, and their order is that of a CSV's columns.
    """
    is_dict = isinstance(value, dict)
    validate({key: item for key, item in value.items() if item is not None} if is_dict else value)
    return value.copy()


ObservedField = Annotated[Observed, WrapValidator(_validate_and_keep)]
