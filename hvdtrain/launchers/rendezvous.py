"""The HTTP key-value store through which Gloo's ranks find each other's addresses."""

import socket
import socketserver
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

_MAX_VALUE_BYTES = 2**24
_POLL_SECONDS = 0.02  # how long closing a store may take
_NUMBERS = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE")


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
        threading.Thread(target=store.serve_forever, args=[_POLL_SECONDS], daemon=True).start()
        try:
            yield store
        finally:
            store.shutdown()


class Rendezvous:
    """Serves a new store for each group of ranks, so that no rank of an earlier group can reach it."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._serving = ExitStack()

    def open(self, hosts: Sequence[str]) -> list[dict[str, str]]:
        """Returns the variables for each rank, given each rank's host."""
        self.close()
        store = self._serving.enter_context(serve_store(self._address))
        places = rank_variables(hosts)
        for place in places:  # when Horovod starts again, it reads its place from the store
            key = f"/rank_and_size/{place['HOROVOD_HOSTNAME']}:{place['HOROVOD_LOCAL_RANK']}"
            store.values[key] = ",".join(place[f"HOROVOD_{name}"] for name in _NUMBERS).encode()
        return [place | store_variables(self._address, store.port) for place in places]

    def close(self) -> None:
        """Closes the store, which fails the ranks that still wait there for a lost peer."""
        self._serving.close()


def store_variables(address: str, port: int) -> dict[str, str]:
    return {"HOROVOD_GLOO_RENDEZVOUS_ADDR": address, "HOROVOD_GLOO_RENDEZVOUS_PORT": str(port)}


def rank_variables(hosts: Sequence[object]) -> list[dict[str, str]]:
    """Returns the variables that tell Horovod each rank's position in the job, given each rank's host.

    A rank's cross group consists of the ranks that have the same local rank on all hosts.
    """
    slots = Counter(hosts)
    seen: Counter[object] = Counter()
    places = []
    for rank, host in enumerate(hosts):
        cross = [other for other, count in slots.items() if count > seen[host]]
        numbers = (rank, len(hosts), seen[host], slots[host], cross.index(host), len(cross))
        place = {"HOSTNAME": f"host{list(slots).index(host)}", **dict(zip(_NUMBERS, numbers, strict=True))}
        places.append({f"HOROVOD_{name}": str(value) for name, value in place.items()})
        seen[host] += 1
    return places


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
        # because a store serves only one group.
        self._reply(HTTPStatus.OK)

    def log_message(self, *_: object) -> None:
        """Logs nothing, because ranks poll a hundred times a second."""

    def _reply(self, status: HTTPStatus, body: bytes = b"") -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
