"""The options that apply to a whole run and not to one row."""

import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from stepbench.core import gpus, parse
from stepbench.core.errors import UsageError, unknown


@dataclass(frozen=True)
class Option:
    """How a setting is typed. One without a metavar is a switch."""

    parse: parse.Parser
    metavar: str | None
    help: str


def _setting(default: Any, parser: parse.Parser, metavar: str | None, help: str) -> Any:
    return field(default=default, metadata={"option": Option(parser, metavar, help)})


def _device(raw: object) -> str:
    text = parse.word(raw)
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", text):
        raise unknown("device", raw, ("cpu", "cuda", "cuda:1", "auto"))
    return text


def _project(raw: object) -> str:
    """By W&B's own rule, which its client would apply only after the measuring."""
    name = str(raw).strip()
    if isinstance(raw, bool) or not re.fullmatch(r"[^/\\#?%:]{1,128}", name) or not name.isprintable():
        raise UsageError(
            f"{raw!r} is not a project's name, which has 1 to 128 characters and none of / \\ # ? % :. "
            "WANDB_ENTITY sets the team."
        )
    return name


@dataclass(frozen=True)
class Settings:
    device: str = _setting("auto", _device, "DEVICE", "cpu, cuda or cuda:N (default: cuda if there is one)")
    gpu: str | None = _setting(None, gpus.parse_gpu, "NAME", f"the GPU to fit: {', '.join(gpus.GPUS)}")
    gpu_memory: int | None = _setting(
        None, parse.memory_size, "SIZE", "the memory that the whole process must fit, such as 40GB or 24GiB"
    )
    max_batch: bool = _setting(False, parse.switch, None, "find the largest batch that fits")
    min_gpus: bool = _setting(
        False,
        parse.switch,
        None,
        "find the smallest world size that fits, with fsdp unless --parallel is given",
    )
    objective: str = _setting(
        "throughput",
        parse.choice(("throughput", "memory")),
        "KIND",
        "throughput (default), or memory for the smallest peak",
    )
    global_batch: int | None = _setting(
        None, parse.integer(1), "N", "samples to an update: the micro-batch is traded against accumulation"
    )
    train_steps: int | None = _setting(
        None, parse.integer(1), "N", "the job's length, so that compile time counts"
    )
    emit: Path | None = _setting(None, parse.path, "FILE.py", "write a training loop with the winning set-up")
    out: Path | None = _setting(None, parse.path, "FILE.json", "save the results, after every process")
    wandb: str | None = _setting(None, _project, "PROJECT", "log the results to Weights & Biases, at the end")
    resume: bool = _setting(False, parse.switch, None, "keep what --out holds and run the rest")
    trace: Path | None = _setting(
        None, parse.path, "DIR", "write a Chrome trace of each row, from a separate pass"
    )
    memory_snapshot: Path | None = _setting(
        None, parse.path, "FILE.pickle", "write a CUDA memory snapshot, for pytorch.org/memory_viz"
    )
    rounds: int | None = _setting(
        None, parse.integer(1, 1000), "N", "processes per row (default: 3 to 10, until the verdict is clear)"
    )
    warmup: int | None = _setting(
        None, parse.integer(0, 100_000), "N", "untimed steps per process (default: until they settle)"
    )
    steps: int | None = _setting(
        None, parse.integer(1, 100_000), "N", "timed steps per process (default: adapts to the step)"
    )
    time_limit: float | None = _setting(None, parse.positive, "S", "seconds for the whole command")
    timeout: float = _setting(1800.0, parse.positive, "S", "seconds for one process (default: 1800)")
    seed: int = _setting(0, parse.integer(0, 2**32 - 1), "N", "seeds weights, batch and dropout (default: 0)")
    weights: str = _setting(
        "random",
        parse.choice(("random", "pretrained")),
        "KIND",
        "random (default; downloads only the config) or pretrained",
    )
    trust_remote_code: bool = _setting(False, parse.switch, None, "run code that comes with a Hub model")
    dry_run: bool = _setting(False, parse.switch, None, "check the request, list the rows and stop")


SETTINGS: dict[str, Option] = {entry.name: entry.metadata["option"] for entry in fields(Settings)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
