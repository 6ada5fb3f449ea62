"""A scripted HTTP server on loopback: a receiver, a file host, or a stand-in for a sender's API."""

import base64
import json
import secrets
import threading
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

from standardwebhooks import Webhook

from tests.running import eventually


@dataclass(frozen=True)
class Seen:
    method: str
    target: str
    headers: Message
    body: bytes

    @property
    def path(self):
        return self.target.partition("?")[0]

    def verified(self, secret):
        return Webhook(secret).verify(self.body, dict(self.headers))


def reply(status=200, body=b"", **headers):
    """`body` is bytes, text, JSON, or a function that gives the pieces."""
    if isinstance(body, dict | list):
        body = json.dumps(body)
    body = body.encode() if isinstance(body, str) else body
    headers = {name.replace("_", "-"): str(value) for name, value in headers.items()}
    if isinstance(body, bytes):
        headers.setdefault("content-length", str(len(body)))
    return status, headers, body


def new_secret():
    return "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()


def signed(secret, body, message_id=None, at=None):
    """The arguments of a POST, signed by the `standardwebhooks` package."""
    text = body if isinstance(body, str) else json.dumps(body)
    message_id, at = message_id or uuid4().hex, at or datetime.now(UTC)
    headers = {
        "webhook-id": message_id,
        "webhook-timestamp": str(int(at.timestamp())),
        "webhook-signature": Webhook(secret).sign(message_id, at, text),
    }
    return {"content": text, "headers": headers}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        sent = self.rfile.read(int(self.headers.get("content-length", 0)))
        seen = Seen(self.command, self.path, self.headers, sent)
        self.server.seen.append(seen)
        routes = self.server.routes
        script = routes.get(seen.target) or routes.get(seen.path) or [reply(404)]
        step = script.pop(0) if len(script) > 1 else script[0]
        status, headers, body = step(seen) if callable(step) else step
        with suppress(OSError):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            for piece in body() if callable(body) else [body]:
                self.wfile.write(piece)

    def do_POST(self):
        self.do_GET()

    def do_CONNECT(self):
        self.do_GET()

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, tls=None, address=("127.0.0.1", 0)):
        super().__init__(address, _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.port = self.server_address[1]
        self.url = f"http://{address[0]}:{self.port}"
        self.routes, self.seen, self.closing = {}, [], threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def on(self, target, *script):
        """Each request takes the next reply, and the last one stays. Gives the URL."""
        self.routes[target] = list(script)
        return self.url + target

    def hang(self, _seen):
        self.closing.wait()
        return reply(500)

    def requests(self, path, at_least=0):
        def found():
            return [seen for seen in self.seen if seen.path == path]

        eventually(lambda: len(found()) >= at_least)
        return found()
