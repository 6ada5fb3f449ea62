"""A loopback proxy in front of a test's own service, which spoils the replies it is told to."""

import re
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

_HOP_BY_HOP = ("connection", "content-length", "host", "transfer-encoding")


@dataclass
class Fault:
    pattern: str
    times: int = 1
    answer: tuple | None = None
    """A status, headers and a body, given without asking the service."""
    lose: bool = False
    """The service gets the request, and the client no reply."""
    cut: int | None = None
    """The connection drops after this many bytes of the body."""
    stall: bool = False
    """With `cut`, it goes silent instead."""
    change: object = None
    """Takes the whole body, and gives another."""
    without: str | None = None
    """A header that the service does not get."""


class Proxy(ThreadingHTTPServer):
    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.upstream = httpx.Client(base_url=target, timeout=900, trust_env=False)
        self.faults, self.requests, self.bodies = [], [], []
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()
        self.upstream.close()

    def spoil(self, pattern, **how):
        self.faults.append(Fault(pattern, **how))

    def sent(self, pattern, header):
        """That header of each request that matched."""
        return [headers[header] for line, headers in self.requests if re.search(pattern, line)]

    def fault_for(self, line):
        for fault in self.faults:
            if fault.times and re.search(fault.pattern, line):
                fault.times -= 1
                return fault
        return Fault("")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def relay(self):
        self.close_connection, line = True, f"{self.command} {self.path}"
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.requests.append((line, self.headers))
        self.server.bodies.append(body)
        fault = self.server.fault_for(line)
        if fault.answer:
            status, headers, content = fault.answer
            self.send(status, headers, [content], fault)
            return
        dropped = (*_HOP_BY_HOP, fault.without)
        headers = {k: v for k, v in self.headers.items() if k.lower() not in dropped}
        request = self.server.upstream.stream(
            self.command, self.path, content=body, headers=headers
        )
        with suppress(OSError, httpx.HTTPError), request as reply:
            if not fault.lose:
                chunks = [fault.change(reply.read())] if fault.change else reply.iter_raw()
                self.send(reply.status_code, reply.headers, chunks, fault)

    do_GET = do_POST = relay  # noqa: N815

    def send(self, status, headers, chunks, fault):
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.send_response_only(status)
        for name, value in headers.items():
            if name.lower() not in _HOP_BY_HOP:
                self.send_header(name, value)
        self.send_header("Connection", "close")
        if status == 204:
            self.end_headers()
            return
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        left = fault.cut
        for whole in chunks:
            if chunk := whole[:left]:
                self.wfile.writelines([b"%x\r\n" % len(chunk), chunk, b"\r\n"])
            if left is not None and not (left := left - len(chunk)):
                if fault.stall:
                    self.server.closing.wait()
                return
        self.wfile.write(b"0\r\n\r\n")
