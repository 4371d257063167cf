"""The fine-tunes of ragged.py and boost.py: examples of many lengths, accumulation, clipping and a schedule.

Lengths are lognormal. The first third of each example has no labels, as a prompt has none.
"""

import math
from typing import NamedTuple

import numpy as np
import peft
import tokenizers
import torch
import transformers


class Workload(NamedTuple):
    config: dict
    batch: int
    accumulate: int
    gb: float  # room for one process
    lora: int = 0
    median: int = 260
    longest: int = 1024
    classifies: bool = False
    qlora: bool = False  # the frozen weights are in 4 bits, and the blocks are checkpointed

    @property
    def per_update(self):
        """The examples in an update."""
        return self.batch * self.accumulate


_QWEN = {"model_type": "qwen3", "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
_LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
_LLAMA |= {"max_position_embeddings": 8192}
_TIED = {"tie_word_embeddings": True}
ADAPTED = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def _sizes(hidden, layers, intermediate):
    return {"hidden_size": hidden, "num_hidden_layers": layers, "intermediate_size": intermediate}


WORKLOADS = {
    "1b-lora": Workload(_LLAMA | _sizes(2048, 16, 8192) | _TIED, 4, 4, gb=13, lora=16),
    "qwen-full": Workload(_QWEN | _sizes(1024, 28, 3072) | _TIED, 4, 4, gb=21),
    "bert-cls": Workload({"model_type": "bert"}, 32, 1, gb=4, median=40, longest=128, classifies=True),
    "8b-lora": Workload(_LLAMA | _sizes(4096, 32, 14336), 2, 4, gb=36, lora=16),
}
WORKLOADS["8b-qlora"] = WORKLOADS["8b-lora"]._replace(gb=20, qlora=True)
_TOKEN_IDS, _PAD, _NO_LABEL = range(5, 500), 1, -100
_SPREAD, _SHORTEST = 0.7, 8
LEARNING_RATE, CLIP, LORA_ALPHA = 1e-5, 1.0, 16


def shrunk(workload):
    """The same kind of workload, for a CPU."""
    small = _sizes(32, 2, 32) | {"vocab_size": _TOKEN_IDS.stop, "num_attention_heads": 2}
    small |= {} if workload.classifies else {"num_key_value_heads": 1, "head_dim": 16}
    return workload._replace(config=workload.config | small, batch=2, median=12, longest=32)


def make_examples(workload, count, seed):
    rng, examples = np.random.default_rng(seed), []
    lengths = np.clip(rng.lognormal(math.log(workload.median), _SPREAD, count), _SHORTEST, workload.longest)
    for length in lengths.astype(int).tolist():
        ids = rng.integers(_TOKEN_IDS.start, _TOKEN_IDS.stop, length).tolist()
        labels = length % 2 if workload.classifies else [_NO_LABEL] * (length // 3) + ids[length // 3 :]
        examples.append({"input_ids": ids, "labels": labels})
    return examples


def mean_tokens(workload, examples):
    """The real tokens in an update on these examples."""
    return sum(len(one["input_ids"]) for one in examples) * workload.per_update / len(examples)


def dense_batch(workload, tokens):
    """One batch without padding, with an update's examples and at least so many tokens."""
    shape = workload.per_update, math.ceil(tokens / workload.per_update / 8) * 8
    ids = torch.randint(_TOKEN_IDS.start, _TOKEN_IDS.stop, shape)
    return {"input_ids": ids, "labels": ids[:, 0] % 2 if workload.classifies else ids}


def collate(examples, multiple=1):
    """Pad on the right to the longest example, rounded up to a multiple."""

    def padded(rows, value):
        batch = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, value)
        extra = -batch.shape[1] % multiple
        return torch.nn.functional.pad(batch, (0, extra), value=value) if extra else batch

    ids, labels = ([example[key] for example in examples] for key in ("input_ids", "labels"))
    return {
        "input_ids": padded(ids, _PAD),
        "attention_mask": padded([[1] * len(row) for row in ids], 0),
        "labels": padded(labels, _NO_LABEL) if isinstance(labels[0], list) else torch.tensor(labels),
    }


def _flash_attention(module, q, k, v, mask, scaling=None, cu_seq_lens_q=None, max_length_q=None, **_):
    """Causal attention on a padding-free batch, with torch's kernel in place of the package flash-attn."""
    q, k, v = (tensor[0].transpose(0, 1).to(torch.bfloat16) for tensor in (q, k, v))
    lengths = (cu_seq_lens_q, cu_seq_lens_q, int(max_length_q), int(max_length_q))
    return torch.ops.aten._flash_attention_forward(q, k, v, *lengths, 0.0, True, False, scale=scaling)[0][
        None
    ], None


def padding_free():
    """The name of an attention implementation for padding-free batches, and their collator."""
    transformers.AttentionInterface.register("padding_free", _flash_attention)
    return "padding_free", transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)


def build_model(workload, device, attention="sdpa", with_adapters=True):
    config = transformers.AutoConfig.for_model(**workload.config, use_cache=False)
    task = (
        transformers.AutoModelForSequenceClassification
        if workload.classifies
        else transformers.AutoModelForCausalLM
    )
    dtype = torch.bfloat16 if workload.lora and device.type == "cuda" else torch.float32
    torch.manual_seed(0)
    with device:
        model = task.from_config(config, dtype=dtype, attn_implementation=attention)
    if workload.qlora and with_adapters:
        model = _in_4_bits(model, attention, device)
    if workload.lora and with_adapters:
        model = peft.get_peft_model(model, lora_config(workload))
    return model.train()


def _in_4_bits(model, attention, device):
    """Load the model's weights as QLoRA's users load a checkpoint."""
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=model.dtype,
    )
    checkpoint = model.cpu().state_dict()
    torch.cuda.empty_cache()
    options = {"dtype": model.dtype, "attn_implementation": attention, "device_map": {"": device}}
    return type(model).from_pretrained(
        None, config=model.config, state_dict=checkpoint, quantization_config=nf4, **options
    )


def lora_config(workload):
    return peft.LoraConfig(
        r=workload.lora, lora_alpha=LORA_ALPHA, target_modules=ADAPTED, task_type="CAUSAL_LM"
    )


def stand_in_tokenizer():
    """For trainers that want a tokenizer although the examples are tokenized. It needs no download."""
    words = ["<unk>", "<pad>", "<s>", "</s>", *map(str, range(4, _TOKEN_IDS.stop))]
    vocabulary = tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<unk>")
    special = {"unk_token": "<unk>", "pad_token": words[_PAD], "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(vocabulary), **special)


def trainer_options(workload, device, updates, folder):
    """The keywords of TrainingArguments that all ways of training have in common."""
    return {
        "output_dir": folder,
        "per_device_train_batch_size": workload.batch,
        "gradient_accumulation_steps": workload.accumulate,
        "max_steps": updates,
        "learning_rate": LEARNING_RATE,
        "max_grad_norm": CLIP,
        "optim": "adamw_torch_fused",
        "gradient_checkpointing": workload.qlora,
        "bf16": device.type == "cuda",
        "use_cpu": device.type == "cpu",
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def optimizer_and_schedule(model, updates):
    """What Trainer makes of `trainer_options`, for a loop without it."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, LEARNING_RATE, weight_decay=0, fused=True)
    return optimizer, transformers.get_linear_schedule_with_warmup(optimizer, 0, updates)


def add_arguments(parser):
    """Add a fine-tune's options to those of clock.py."""
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--skip", type=int, default=0, help="leave out the examples of so many first updates")


def from_arguments(args):
    """Return the workload, its examples, and the real tokens of a timed update.

    Scripts with the same sum of `--skip` and `--untimed` are timed on the same examples.
    """
    workload = shrunk(WORKLOADS[args.workload]) if args.tiny else WORKLOADS[args.workload]
    first, size = args.skip + args.untimed, workload.per_update
    examples = make_examples(workload, (first + args.rounds * args.updates) * size, seed=0)
    return workload, examples[args.skip * size :], mean_tokens(workload, examples[first * size :])
