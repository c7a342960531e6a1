"""An OpenAI-compatible server on loopback, whose answers a test chooses."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(content, finish_reason="stop", **message):
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": {"completion_tokens": 3}}, {}


def failure(status, text="no", **headers):
    return status, {"error": {"message": text}}, {name.replace("_", "-"): value for name, value in headers.items()}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(lambda: (200, {"data": [{"id": name} for name in self.server.models]}, {}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        self.server.times.append(time.monotonic())
        self.answer(lambda: self.server.reply(body) if body["model"] in self.server.models else failure(404))

    def answer(self, make):
        given = self.headers.get("Authorization")
        self.server.keys.add(given)
        refused = self.server.key and given != f"Bearer {self.server.key}"
        status, body, headers = failure(401, f"Wrong key: {given}") if refused else make()
        with suppress(OSError):  # the client may have left
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def serving(reply, models=("stub",), key=None):
    """`reply` is a function from a request's body to a status, a body and headers."""
    with Server(("127.0.0.1", 0), Handler) as server:
        server.reply, server.models, server.key = reply, models, key
        server.requests, server.times, server.keys = [], [], set()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
