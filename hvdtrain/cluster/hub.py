"""The listening end of the ranks' links. It hears only connections that have proved that they belong to the job."""

import selectors
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from hvdtrain.cluster.links import Link, listen, proof, proves

_MAX_STRANGERS = 64


class Hub:
    def __init__(self, address: str, token: str, peers: int) -> None:
        self._token = token
        self._room = _MAX_STRANGERS + peers
        self._listener = listen(address, self._room)
        self.port: int = self._listener.getsockname()[1]
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._strangers: dict[Link, None] = {}  # connections that have not authenticated yet, oldest first
        self._names: dict[Link, Any] = {}
        self._links: dict[Any, Link] = {}

    def poll(self, seconds: float) -> Iterator[tuple[Any, dict[str, Any] | None]]:
        """Yields each message with its sender's name. None means that the sender's connection has closed."""
        for key, _ in self._selector.select(seconds):
            if key.data is None:
                self._accept()
            elif key.data.socket.fileno() >= 0:  # an earlier message may have led to its closing
                yield from self._receive(key.data)

    def send(self, name: object, /, **message: Any) -> None:
        if link := self._links.get(name):
            link.send(**message)

    def send_to_all(self, **message: Any) -> None:
        for link in self._names:
            link.send(**message)

    def drop(self, name: object) -> None:
        if link := self._links.get(name):
            self._close(link)

    def close(self) -> None:
        for link in [*self._strangers, *self._names]:
            self._close(link)
        self._listener.close()
        self._selector.close()

    def _accept(self) -> None:
        with suppress(OSError):
            link = Link(self._listener.accept()[0])
            link.socket.settimeout(1)
            self._selector.register(link.socket, selectors.EVENT_READ, link)
            self._strangers[link] = None
        if len(self._strangers) > max(_MAX_STRANGERS, self._room - len(self._names)):
            self._close(next(iter(self._strangers)))

    def _receive(self, link: Link) -> Iterator[tuple[Any, dict[str, Any] | None]]:
        try:
            messages = link.receive()
        except OSError:
            name = self._names.get(link)
            self._close(link)
            if name is not None:
                yield name, None
            return
        for message in messages:
            if link in self._names:
                yield self._names[link], message
            elif link in self._strangers and proves(message, self._token, name := message.get("rank")):
                del self._strangers[link]
                self._names[link] = name
                self._links[name] = link
                link.trust()
                link.send(proof=proof(self._token, "hub"))
            else:
                self._close(link)

    def _close(self, link: Link) -> None:
        with suppress(KeyError, ValueError):
            self._selector.unregister(link.socket)
        link.socket.close()
        self._strangers.pop(link, None)
        self._links.pop(self._names.pop(link, None), None)
