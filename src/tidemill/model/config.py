"""The options of `[model]`."""

from dataclasses import dataclass
from typing import Literal

from tidemill.core.options import Options, option


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Options):
    """The model to train, and where it runs."""

    name: str = option(..., "A causal language model on the Hugging Face hub, or a folder that holds one.")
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
        None, "The most tokens in a prompt and its answer together. By default, the model's own limit.", ge=2
    )
    threads: int | None = option(
        None, "CPU threads for the model. By default, the physical cores that the run may use.", resumable=True, ge=1
    )
