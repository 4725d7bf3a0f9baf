"""Stand-ins for vLLM and SGLang, which compute with plain transformers: `python fake_server.py KIND FLAGS...`.

They keep to the routes, fields, keys and pausing of vLLM 0.35 and SGLang 1.0, as read from those servers' source.
"""

import argparse
import json
import os
import select
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


class Refused(Exception):
    pass


class Fake:
    def __init__(self, folder, key=None, admin_key=None, context=128):
        self.name, self.key, self.admin_key, self.context = str(folder), key, admin_key, context
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model, self.adapters = AutoModelForCausalLM.from_pretrained(folder), {}
        self.changed = threading.Condition()
        self.is_paused, self.pauses, self.running = False, 0, 0
        # For tests to set and to read.
        self.stalls_at = None
        self.stalled = 0
        self.ignores_weights = False
        self.aborts_without_logprobs = False
        self.budgets = []

    def answer(self, path, body, key, has_hung_up):
        if not self.admits(path, key):
            raise Refused(401, "Unauthorized")
        if path == "/v1/models":
            return {"data": [{"id": self.name, "max_model_len": self.context}, *({"id": n} for n in self.adapters)]}
        return self.route(path, body, has_hung_up)

    def logprobs(self, adapter, tokens, temperature=1.0):
        if adapter is not None and adapter not in self.adapters:
            raise Refused(404, f"no adapter {adapter}")
        with torch.no_grad():
            logits = self.adapters.get(adapter, self.model)(torch.tensor([tokens])).logits[0]
        return (logits / (temperature or 1)).log_softmax(-1)

    def score(self, adapter, tokens):
        return self.logprobs(adapter, tokens)[range(len(tokens) - 1), tokens[1:]].tolist()

    def sample(self, adapter, prompt, budget, temperature, seed, stop, has_hung_up):
        if not 1 <= budget <= self.context - len(prompt):
            raise Refused(400, "the prompt and the new tokens don't fit in the context")
        generator, tokens, logprobs, pauses = torch.Generator().manual_seed(seed), [], [], self.pauses
        self.budgets.append(budget)
        while len(tokens) < budget:
            if len(tokens) == self.stalls_at:
                with self.changed:
                    self.stalled += 1
                    while pauses == self.pauses and not has_hung_up():
                        self.changed.wait(0.02)
                    self.stalled -= 1
            if pauses != self.pauses or has_hung_up():
                return tokens, None if self.aborts_without_logprobs else logprobs, "abort"
            row = self.logprobs(adapter, prompt + tokens, temperature)[-1]
            tokens.append(int(torch.multinomial(row.exp(), 1, generator=generator) if temperature else row.argmax()))
            logprobs.append(float(row[tokens[-1]]))
            if tokens[-1] == self.tokenizer.eos_token_id or any(s in self.tokenizer.decode(tokens) for s in stop):
                return tokens, logprobs, "stop"
        return tokens, logprobs, "length"

    @contextmanager
    def request(self):
        with self.changed:
            self.wait_while_paused()
            self.running += 1
        try:
            yield
        finally:
            with self.changed:
                self.running -= 1
                self.changed.notify_all()

    def set_paused(self, is_paused):
        with self.changed:
            self.is_paused, self.pauses = is_paused, self.pauses + is_paused
            self.changed.notify_all()
            self.changed.wait_for(lambda: not (is_paused and self.running))

    def load_weights(self, folder):
        if not self.ignores_weights:
            self.model = AutoModelForCausalLM.from_pretrained(folder)

    def load_adapter(self, body):
        import peft

        if body["lora_name"] in self.adapters:
            raise Refused(400, "already loaded")
        if not self.ignores_weights:
            base = AutoModelForCausalLM.from_pretrained(self.name)
            self.last_adapter = peft.PeftModel.from_pretrained(base, body["lora_path"])
        self.adapters[body["lora_name"]] = self.last_adapter


class Vllm(Fake):
    def admits(self, path, key):
        return not path.startswith("/v1") or self.key in (None, key)

    def wait_while_paused(self):
        if self.is_paused:
            raise Refused(503, "paused")

    def route(self, path, body, has_hung_up):
        match path:
            case "/v1/completions":
                with self.request():
                    return {"choices": [self.complete(body, has_hung_up)]}
            case "/pause?mode=abort" | "/resume":
                self.set_paused(path != "/resume")
                return {"status": "paused" if self.is_paused else "resumed"}
            case "/collective_rpc" if body["method"] == "reload_weights":
                self.load_weights(body["kwargs"]["weights_path"])
                return {"results": [None]}
            case "/reset_prefix_cache":
                return {"success": not self.running}
            case "/v1/load_lora_adapter":
                self.load_adapter(body)
                return "Success: added"
            case "/v1/unload_lora_adapter":
                del self.adapters[body["lora_name"]]
                return "Success: removed"
        raise Refused(404, "Not Found")

    def complete(self, body, has_hung_up):
        adapter, prompt = None if body["model"] == self.name else body["model"], body["prompt"]
        if body.get("prompt_logprobs") == 0:
            pairs = zip(prompt[1:], self.score(adapter, prompt), strict=True)
            return {"prompt_logprobs": [None, *({str(token): {"logprob": value}} for token, value in pairs)]}
        if len(body["stop"]) > 4:
            raise Refused(400, "too many stop strings")
        options = [body[name] for name in ("max_tokens", "temperature", "seed", "stop")]
        tokens, logprobs, reason = self.sample(adapter, prompt, *options, has_hung_up)
        return {
            "token_ids": tokens if body.get("return_token_ids") else None,
            "logprobs": {"token_logprobs": logprobs} if body.get("logprobs") == 0 and logprobs else None,
            "finish_reason": reason,
        }


class Sglang(Fake):
    def admits(self, path, key):
        return self.key in (None, key) if path in ("/generate", "/v1/models") else key and key == self.admin_key

    def wait_while_paused(self):
        self.changed.wait_for(lambda: not self.is_paused)

    def route(self, path, body, has_hung_up):
        match path:
            case "/generate":
                with self.request():
                    return self.generate(body, has_hung_up)
            case "/pause_generation" | "/continue_generation":
                self.set_paused(body.get("mode") == "abort")
                return {"status": "ok"}
            case "/update_weights_from_disk":
                self.load_weights(body["model_path"])
                return {"success": not self.running}
            case "/load_lora_adapter":
                self.load_adapter(body)
                return {"success": True}
            case "/unload_lora_adapter":
                return {"success": bool(self.adapters.pop(body["lora_name"], None))}
        raise Refused(404, "Not Found")

    def generate(self, body, has_hung_up):
        adapter, prompt, given = body["lora_path"], body["input_ids"], body["sampling_params"]
        if not given["max_new_tokens"]:
            triples = [[v, t, None] for v, t in zip([None, *self.score(adapter, prompt)], prompt, strict=True)]
            return {"meta_info": {"input_token_logprobs": triples[body["logprob_start_len"] :]}}
        if given["top_k"] == 0:
            raise Refused(400, "top_k must be -1 or at least 1")
        options = [given[name] for name in ("max_new_tokens", "temperature", "sampling_seed", "stop")]
        tokens, logprobs, reason = self.sample(adapter, prompt, *options, has_hung_up)
        about = {"finish_reason": {"type": reason}}
        if body["return_logprob"] and logprobs:
            about["output_token_logprobs"] = [[v, t, None] for v, t in zip(logprobs, tokens, strict=True)]
        return {"output_ids": tokens, "meta_info": about}


KINDS = {"vllm": Vllm, "sglang": Sglang}


def listen(fake, port=0):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            key, status = self.headers.get("Authorization", "").removeprefix("Bearer "), 200
            try:
                reply = fake.answer(self.path, body, key, lambda: bool(select.select([self.connection], [], [], 0)[0]))
            except Refused as refusal:
                status, reply = refusal.args[0], {"error": {"message": refusal.args[1]}}
            self.send_response(status)
            self.end_headers()
            self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    return Server(("127.0.0.1", port), Handler)


@contextmanager
def serving(fake, port=0):
    """On a thread of this process. Yields the URL."""
    with listen(fake, port) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def main(kind, *flags):
    parser, environment = argparse.ArgumentParser(), os.environ
    for flag in ("--host", "--port", "--dtype", "--max-lora-rank"):
        parser.add_argument(flag)
    parser.add_argument("--enable-lora", action="store_true")
    if kind == "vllm":
        parser.add_argument("model_path")
        parser.add_argument("--max-model-len", dest="context_length")
        parser.add_argument("--logprobs-mode", choices=["processed_logprobs"], required=True)
        for flag in ("--tensor-parallel-size", "--generation-config"):
            parser.add_argument(flag)
        assert environment["VLLM_SERVER_DEV_MODE"] == environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] == "1"
    else:
        for flag in ("--model-path", "--context-length", "--tp-size", "--config", "--lora-target-modules"):
            parser.add_argument(flag)
    given = parser.parse_args(flags)
    key = environment["VLLM_API_KEY"] if kind == "vllm" else Path(given.config).read_text().split("api-key:")[1].strip()
    fake = KINDS[kind](given.model_path, key, environment.get("SGLANG_ADMIN_API_KEY"), int(given.context_length))
    listen(fake, int(given.port)).serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
