"""A TCP proxy that emulates a network, and counts what passes.

Each request is held for a round trip, and a connection's first for two, as for its handshake.
Replies share one bandwidth. Slow start, loss and TLS are not emulated.
"""

import asyncio
from collections import deque
from typing import Any

_BURST_SECONDS = 0.005  # It makes up for timers that fire late.


class EmulatedNetwork:
    def __init__(self, host: str, port: int, latency: float, bandwidth: float | None) -> None:
        self.server_address, self.latency, self.bandwidth = (host, port), latency, bandwidth
        self.requests = self.reply_bytes = 0
        self.free_at = 0.0

    def accept(self) -> asyncio.Protocol:
        return _ClientSide(self)


class _Side(asyncio.Protocol):
    """One end of a proxied connection. It reads only while the other end can write."""

    transport: Any = None
    other: "_Side"

    def connection_made(self, transport: Any) -> None:
        self.transport, self.loop, self._holds = transport, asyncio.get_running_loop(), 0

    def hold(self, change: int) -> None:
        self._holds += change
        (self.transport.pause_reading if self._holds else self.transport.resume_reading)()

    def pause_writing(self) -> None:
        self.other.hold(+1)

    def resume_writing(self) -> None:
        self.other.hold(-1)

    def connection_lost(self, _: Exception | None) -> None:
        if self.other.transport:
            self.other.transport.close()

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)


class _ClientSide(_Side):
    def __init__(self, network: EmulatedNetwork) -> None:
        self._network, self.other = network, _ServerSide(network, self)
        self._waiting = deque[bytes]()

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._open_at = self.loop.time() + self._network.latency
        self.hold(+1)
        self._connecting = self.loop.create_task(self._connect())

    async def _connect(self) -> None:
        try:
            await self.loop.create_connection(lambda: self.other, *self._network.server_address)
        except OSError:
            self.transport.abort()
        else:
            self.hold(-1)

    def data_received(self, data: bytes) -> None:
        self._network.requests += data.count(b" HTTP/1.1\r\n")
        self._waiting.append(data)
        due = max(self.loop.time(), self._open_at) + self._network.latency
        self.loop.call_at(due, lambda: self.other.write(self._waiting.popleft()))


class _ServerSide(_Side):
    def __init__(self, network: EmulatedNetwork, client: _ClientSide) -> None:
        self._network, self.other = network, client

    def data_received(self, data: bytes) -> None:
        network = self._network
        if network.bandwidth is None:
            self._deliver(data)
            return
        begins = max(network.free_at, self.loop.time() - _BURST_SECONDS)
        network.free_at = begins + len(data) / network.bandwidth
        self.hold(+1)
        self.loop.call_at(network.free_at, self._release, data)

    def _release(self, data: bytes) -> None:
        self._deliver(data)
        self.hold(-1)

    def _deliver(self, data: bytes) -> None:
        self._network.reply_bytes += len(data)
        self.other.write(data)
