"""The server backends: how to start vLLM and SGLang, what to send them, and how to read their replies."""

from tidemill.engine.servers.backend import Backend
from tidemill.engine.servers.sglang import Sglang
from tidemill.engine.servers.vllm import Vllm

BACKENDS: dict[str, Backend] = {"vllm": Vllm(), "sglang": Sglang()}
