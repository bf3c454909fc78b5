"""An HTTP proxy on loopback that spoils requests. Usage: proxy.py PORT STORE-PORT

Its `rule` gets each request and gives the answer, mostly through `request.forward()`. Run as a
program, it spoils one request in eight at random.
"""

import contextlib
import http.client
import http.server
import random
import socket
import ssl
import struct
import sys
import threading
from dataclasses import dataclass, field
from urllib.parse import parse_qs, unquote, urlsplit


@dataclass
class Answer:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    sent: int | None = None  # The connection ends after this many bytes of the body.
    resets: bool = False

    def cut(self, sent, resets=False):
        self.sent, self.resets = sent, resets
        return self


RESET = None  # As an answer: the connection is reset without one.


def error(status, code, message="injected", **headers):
    text = f'<?xml version="1.0"?>\n<Error><Code>{code}</Code><Message>{message}</Message></Error>'
    return Answer(status, text.encode(), {k.replace("_", "-"): v for k, v in headers.items()})


class Request(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    upstream = None

    @property
    def key(self):
        return unquote(urlsplit(self.path).path).split("/", 2)[2]

    @property
    def query(self):
        return {k: v[0] for k, v in parse_qs(urlsplit(self.path).query, True).items()}

    @property
    def step(self):
        if "uploads" in self.query:
            return "create"
        if "uploadId" in self.query:
            return {"PUT": "part", "POST": "complete", "DELETE": "abort"}[self.command]
        return self.command.lower()

    @property
    def offset(self):
        return int(self.headers["range"].removeprefix("bytes=").split("-")[0])

    def forward(self):
        """The store's own answer. The request keeps its Host, which the signature covers."""
        if not self.upstream:
            self.upstream = http.client.HTTPConnection("127.0.0.1", self.server.store_port)
        headers = {k: v for k, v in self.headers.items() if k.lower() != "expect"}
        self.upstream.request(self.command, self.path, self.body or None, headers)
        reply = self.upstream.getresponse()
        headers = {k.lower(): v for k, v in reply.getheaders()}
        headers.pop("transfer-encoding", None)
        return Answer(reply.status, reply.read(), headers)

    def serve(self):
        length = int(self.headers.get("content-length", 0))
        self.body = self.rfile.read(length)
        answer = self.server.rule(self) if len(self.body) == length else RESET
        if answer is not RESET:
            if self.command != "HEAD" or "content-length" not in answer.headers:
                answer.headers["content-length"] = len(answer.body)
            lines = [
                f"HTTP/1.1 {answer.status} -",
                *(f"{k}: {v}" for k, v in answer.headers.items()),
            ]
            self.wfile.write("\r\n".join([*lines, "", ""]).encode())
            if self.command != "HEAD":
                self.wfile.write(memoryview(answer.body)[: answer.sent])
        if answer is RESET or answer.resets:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        self.close_connection = answer is RESET or answer.sent is not None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def handle(self):
        with contextlib.suppress(OSError):  # Clients hang up whenever they like.
            super().handle()
        if self.upstream:
            self.upstream.close()


class Proxy(http.server.ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, port, store_port, rule=Request.forward, certificate=None):
        super().__init__(("127.0.0.1", port), Request)
        self.store_port, self.rule = store_port, rule
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


def spoil(request, chance=1 / 8):
    if random.random() >= chance:
        return request.forward()
    fault = random.choice(["throttle", "error", "reset", "lost answer", "short body"])
    if fault == "throttle":
        return error(503, "SlowDown")
    if fault == "error":
        return error(500, "InternalError")
    if fault == "reset":
        return RESET
    answer = request.forward()
    if fault == "lost answer" or not answer.body:
        return RESET
    return answer.cut(random.randrange(len(answer.body)), resets=random.random() < 0.5)


if __name__ == "__main__":
    Proxy(int(sys.argv[1]), int(sys.argv[2]), spoil)
    threading.Event().wait()
