"""A stand-in for SGLang that computes with plain transformers, for the faults that a real server won't make on demand.

It stalls at a given token, aborts without log-probabilities, or only says that it has taken new weights. What real
servers do is tested in `tests/servers`.
"""

import json
import select
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers import AutoModelForCausalLM

from tests import tiny


class Refused(Exception):
    pass


class Fake:
    def __init__(self, folder, context=128):
        self.model, self.context = AutoModelForCausalLM.from_pretrained(folder), context
        self.changed = threading.Condition()
        self.is_paused, self.pauses, self.running = False, 0, 0
        # For tests to set and to read.
        self.stalls_at = None
        self.stalled = 0
        self.ignores_weights = False
        self.aborts_without_logprobs = False
        self.budgets = []

    def answer(self, path, body, key, has_hung_up):
        match path:
            case "/v1/models":
                return {"data": [{"id": "fake"}]}
            case "/server_info":
                return {"max_req_input_len": self.context - 6, "max_total_num_tokens": 10_000}
            case "/generate":
                with self.request():
                    return self.generate(body["input_ids"], body["sampling_params"], has_hung_up)
            case "/pause_generation" | "/continue_generation":
                self.set_paused(path == "/pause_generation")
                return {}
            case "/update_weights_from_disk":
                if not self.ignores_weights:
                    self.model = AutoModelForCausalLM.from_pretrained(body["model_path"])
                return {"success": True}
        raise Refused(404, "Not Found")

    def generate(self, prompt, options, has_hung_up):
        if len(prompt) > self.context - 6:
            raise Refused(400, "the prompt is too long")
        if not (budget := options["max_new_tokens"]):
            scores = [None, *tiny.plain_logprobs(self.model, prompt).tolist()]
            return {"meta_info": {"input_token_logprobs": [[each] for each in scores]}}
        self.budgets.append(budget)
        generator, temperature = torch.Generator().manual_seed(options["sampling_seed"]), options["temperature"]
        tokens, logprobs, pauses = [], [], self.pauses

        def is_aborted():
            return pauses != self.pauses or has_hung_up()

        while len(tokens) < budget and not is_aborted() and not set(tokens) & set(options["stop_token_ids"]):
            with torch.no_grad():
                row = (self.model(torch.tensor([prompt + tokens])).logits[0, -1] / (temperature or 1)).log_softmax(-1)
            tokens.append(int(torch.multinomial(row.exp(), 1, generator=generator) if temperature else row.argmax()))
            logprobs.append([float(row[tokens[-1]])])
            if len(tokens) == self.stalls_at:
                with self.changed:
                    self.stalled += 1
                    while not is_aborted():
                        self.changed.wait(0.02)
                    self.stalled -= 1
        was_aborted = is_aborted()
        about = {"output_token_logprobs": None if was_aborted and self.aborts_without_logprobs else logprobs}
        about["finish_reason"] = {"type": "abort" if was_aborted else "stop"}
        return {"output_ids": tokens, "meta_info": about}

    @contextmanager
    def request(self):
        with self.changed:
            self.changed.wait_for(lambda: not self.is_paused)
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


@contextmanager
def serving(fake):
    """Answer with `fake.answer`, on a thread of this process. Yields the URL."""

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
            self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
