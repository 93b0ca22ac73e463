"""The HTTP key-value store through which Gloo's ranks find each other's addresses."""

import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

_MAX_VALUE_BYTES = 2**24


class Store(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, address: str, port: int) -> None:
        super().__init__((address, port), _Handler)
        self.values: dict[str, bytes] = {}

    @property
    def port(self) -> int:
        return self.server_address[1]


@contextmanager
def serve_store(address: str, port: int = 0) -> Iterator[Store]:
    with Store(address, port) as store:
        threading.Thread(target=store.serve_forever, daemon=True).start()
        try:
            yield store
        finally:
            store.shutdown()


class _Handler(BaseHTTPRequestHandler):
    server: Store

    def do_GET(self) -> None:
        value = self.server.values.get(self.path)
        self._reply(HTTPStatus.NOT_FOUND if value is None else HTTPStatus.OK, value or b"")

    def do_PUT(self) -> None:
        length = self.headers.get("Content-Length", "0")
        if not length.isdecimal() or int(length) > _MAX_VALUE_BYTES:
            return self._reply(HTTPStatus.BAD_REQUEST)
        self.server.values[self.path] = self.rfile.read(int(length))
        return self._reply(HTTPStatus.OK)

    def do_DELETE(self) -> None:
        # A finished rank deletes its entry, but other ranks may still need its address. Keeping the entry is safe,
        # because a store serves only one job.
        self._reply(HTTPStatus.OK)

    def log_message(self, *_: object) -> None:
        """Logs nothing, because ranks poll a hundred times a second."""

    def _reply(self, status: HTTPStatus, body: bytes = b"") -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
