"""The server backends: how to start vLLM and SGLang, what to send them, and how to read their replies. No I/O.

Written from the source of vLLM 0.35 and SGLang 1.0.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tidemill.engine.request import Sampling

_VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)


class Call(NamedTuple):
    """An HTTP POST request."""

    path: str
    body: dict[str, Any]


class PartialCompletion(NamedTuple):
    """The tokens that one HTTP request has sampled. A completion takes several if a weight update aborts one."""

    tokens: list[int]
    logprobs: list[float]
    was_aborted: bool


@dataclass(frozen=True, kw_only=True)
class Launch:
    """The settings that a server is started with."""

    model: Path
    port: int
    dtype: str
    context_length: int
    gpus: int
    lora_rank: int
    key: str = field(repr=False)
    key_file: Path
    """A YAML file with the key as `api-key`, since any user can read a command line."""


class Backend(Protocol):
    pause: Call
    """Aborts the requests in progress, which return their tokens so far."""
    resume: Call

    def flags(self, launch: Launch) -> list[object]: ...

    def environment(self, launch: Launch) -> dict[str, str]: ...

    def generate(self, model: str, adapter: str | None, tokens: Sequence[int], sampling: Sampling) -> Call: ...

    def sampled(self, reply: Any) -> PartialCompletion: ...

    def score(self, model: str, adapter: str | None, tokens: Sequence[int]) -> Call: ...

    def scores(self, reply: Any, tokens: Sequence[int]) -> list[float]:
        """The log-probability of every token but the first, at temperature 1."""

    def load_weights(self, folder: Path) -> list[Call]:
        """The calls that load the weights and flush the prefix cache."""

    def load_adapter(self, name: str, folder: Path) -> Call: ...

    def unload_adapter(self, name: str) -> Call: ...

    def unsupported_reason(self, sampling: Sampling) -> str | None:
        """Why the server's log-probabilities would be wrong with these options, or None if they are right."""


class Vllm:
    pause, resume = Call("/pause?mode=abort", {}), Call("/resume", {})

    def flags(self, launch: Launch) -> list[object]:
        flags: list[object] = [launch.model, "--host", "127.0.0.1", "--port", launch.port, "--dtype", launch.dtype]
        flags += ["--max-model-len", launch.context_length, "--tensor-parallel-size", launch.gpus]
        flags += ["--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"]
        rank = next((each for each in _VLLM_RANKS if each >= launch.lora_rank), launch.lora_rank)
        return flags + (["--enable-lora", "--max-lora-rank", rank] if launch.lora_rank else [])

    def environment(self, launch: Launch) -> dict[str, str]:
        switches = ["VLLM_SERVER_DEV_MODE", "VLLM_ALLOW_RUNTIME_LORA_UPDATING", "VLLM_NO_USAGE_STATS"]
        return dict.fromkeys(switches, "1") | {"VLLM_API_KEY": launch.key}

    def generate(self, model: str, adapter: str | None, tokens: Sequence[int], sampling: Sampling) -> Call:
        body = {"model": adapter or model, "prompt": list(tokens), "max_tokens": sampling.max_new_tokens}
        body |= {"temperature": sampling.temperature, "top_p": 1.0, "top_k": 0, "seed": sampling.seed}
        # vLLM takes at most four stop strings. `Request.add` finds the others in the returned tokens.
        return Call(
            "/v1/completions", body | {"stop": list(sampling.stop[:4]), "logprobs": 0, "return_token_ids": True}
        )

    def sampled(self, reply: Any) -> PartialCompletion:
        (choice,) = reply["choices"]
        logprobs = (choice.get("logprobs") or {}).get("token_logprobs", [])
        return PartialCompletion(choice.get("token_ids") or [], logprobs, choice["finish_reason"] == "abort")

    def score(self, model: str, adapter: str | None, tokens: Sequence[int]) -> Call:
        body = {"model": adapter or model, "prompt": list(tokens), "max_tokens": 1, "prompt_logprobs": 0}
        return Call("/v1/completions", body)

    def scores(self, reply: Any, tokens: Sequence[int]) -> list[float]:
        entries = reply["choices"][0]["prompt_logprobs"][1:]
        return [entry[str(token)]["logprob"] for entry, token in zip(entries, tokens[1:], strict=True)]

    def load_weights(self, folder: Path) -> list[Call]:
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        return [Call("/collective_rpc", reload), Call("/reset_prefix_cache", {})]

    def load_adapter(self, name: str, folder: Path) -> Call:
        return Call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    def unload_adapter(self, name: str) -> Call:
        return Call("/v1/unload_lora_adapter", {"lora_name": name})

    def unsupported_reason(self, sampling: Sampling) -> str | None:
        if sampling.top_k or sampling.top_p < 1:
            return "vLLM gives log-probabilities after top_k and top_p, which the trainer can't match. Leave both out."
        if sampling.temperature > 2 or 0 < sampling.temperature < 0.01:
            return "vLLM takes a temperature of 0, or from 0.01 to 2."
        return None


class Sglang:
    pause, resume = Call("/pause_generation", {"mode": "abort"}), Call("/continue_generation", {})

    def flags(self, launch: Launch) -> list[object]:
        flags: list[object] = ["--model-path", launch.model, "--host", "127.0.0.1", "--port", launch.port]
        flags += ["--dtype", launch.dtype, "--context-length", launch.context_length, "--tp-size", launch.gpus]
        lora = ["--enable-lora", "--max-lora-rank", launch.lora_rank, "--lora-target-modules", "all"]
        return flags + ["--config", launch.key_file] + (lora if launch.lora_rank else [])

    def environment(self, launch: Launch) -> dict[str, str]:
        return {"SGLANG_ADMIN_API_KEY": launch.key}

    def generate(self, model: str, adapter: str | None, tokens: Sequence[int], sampling: Sampling) -> Call:
        options = {"max_new_tokens": sampling.max_new_tokens, "temperature": sampling.temperature}
        filters = {"top_p": sampling.top_p, "top_k": sampling.top_k or -1}
        ends = {"sampling_seed": sampling.seed, "stop": list(sampling.stop[:32])}
        return self._call(adapter, tokens, sampling_params=options | filters | ends)

    def sampled(self, reply: Any) -> PartialCompletion:
        meta = reply["meta_info"]
        logprobs = [entry[0] for entry in meta.get("output_token_logprobs") or []]
        return PartialCompletion(reply.get("output_ids") or [], logprobs, meta["finish_reason"]["type"] == "abort")

    def score(self, model: str, adapter: str | None, tokens: Sequence[int]) -> Call:
        return self._call(adapter, tokens, sampling_params={"max_new_tokens": 0}, logprob_start_len=0)

    def scores(self, reply: Any, tokens: Sequence[int]) -> list[float]:
        return [entry[0] for entry, _ in zip(reply["meta_info"]["input_token_logprobs"][1:], tokens[1:], strict=True)]

    def load_weights(self, folder: Path) -> list[Call]:
        return [Call("/update_weights_from_disk", {"model_path": str(folder), "flush_cache": True})]

    def load_adapter(self, name: str, folder: Path) -> Call:
        return Call("/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    def unload_adapter(self, name: str) -> Call:
        return Call("/unload_lora_adapter", {"lora_name": name})

    def unsupported_reason(self, sampling: Sampling) -> str | None:
        return None

    def _call(self, adapter: str | None, tokens: Sequence[int], **rest: Any) -> Call:
        return Call("/generate", {"input_ids": list(tokens), "return_logprob": True, "lora_path": adapter, **rest})


BACKENDS: dict[str, Backend] = {"vllm": Vllm(), "sglang": Sglang()}
