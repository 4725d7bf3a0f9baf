"""The options of `[model]`."""

from dataclasses import dataclass, field
from typing import Literal

from tidemill.core.options import Options, option


@dataclass(frozen=True, kw_only=True)
class LoraConfig(Options):
    """Train a low-rank adapter, and leave the model's own weights as they are."""

    rank: int = option(0, "The adapter's rank. 0 trains all the weights instead.", ge=0)
    alpha: float = option(32.0, "The adapter's output is scaled by this over `rank`.", gt=0)
    targets: list[str] = option(
        [], 'The layers to adapt, such as `["q_proj", "v_proj"]`. By default, every linear one but the output layer.'
    )
    merge: bool = option(False, "Save a whole model with the adapter merged in, beside the adapter.", resumable=True)


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Options):
    """The model to train, and where it runs."""

    name: str = option(
        ..., "A causal language model on the Hugging Face hub, or a folder with one or with its adapter."
    )
    device: Literal["auto", "cpu", "cuda", "mps"] = option(
        "auto", "`auto` takes CUDA where there is a GPU, and otherwise the CPU.", resumable=True
    )
    dtype: Literal["auto", "float32", "bfloat16"] = option(
        "auto",
        "The type to compute in. `auto` is bfloat16 on a GPU that has it, and otherwise float32. "
        "The optimiser always keeps float32 weights.",
        resumable=True,
    )
    context_length: int | None = option(
        None, "The most tokens in a prompt and its completion together. By default, the model's own limit.", ge=2
    )
    threads: int | None = option(
        None, "CPU threads for the model. By default, the physical cores that the run may use.", resumable=True, ge=1
    )
    lora: LoraConfig = field(default_factory=LoraConfig)
