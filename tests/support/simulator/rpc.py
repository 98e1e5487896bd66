"""A gRPC channel and an asyncio server, as far as zch uses them, over the simulated network."""

import asyncio
import collections
import functools
import types

import grpc

from simulator.network import END, Call, latency
from simulator.scheduler import scheduler

_Code = grpc.StatusCode


class Channel:
    def __init__(self, network, target, options=()):
        self.network, self.address = network, target.removeprefix("dns:///")
        self.calls, self.closed = [], False
        self.unary_unary = functools.partial(_Method, self, False, False)
        self.unary_stream = functools.partial(_Method, self, False, True)
        self.stream_unary = functools.partial(_Method, self, True, False)

    def close(self):
        self.closed = True
        for call in self.calls:
            call.end(_Code.CANCELLED, "Channel closed!")


class _Method:
    def __init__(
        self, channel, uploads, downloads, path, request_serializer, response_deserializer, **_
    ):
        self._channel, self._uploads, self._downloads = channel, uploads, downloads
        self._path, self._serialize, self._parse = path, request_serializer, response_deserializer

    def __call__(self, request, *more, **options):
        call = self.future(request, *more, **options)
        return call if self._downloads else call.result()

    def future(self, request, timeout=None, metadata=None):
        channel = self._channel
        if channel.closed:
            raise ValueError("Cannot invoke RPC on closed channel!")
        call = Call(channel.network, channel.address, self._path, self._parse, timeout, metadata)
        channel.calls.append(call)
        if self._uploads:
            scheduler.start_thread(scheduler.process, lambda: self._upload(call, request))
        else:
            call.send(self._serialize(request), END)
        return call

    def _upload(self, call, requests):
        for request in requests:
            if call.done():
                return
            call.send(self._serialize(request))
        if not call.done():
            call.send(END)


class Server:
    def __init__(self, network, handlers=(), options=()):
        self._network, self._handlers = network, list(handlers)
        self.process, self.loop = scheduler.process, asyncio.get_running_loop()
        self.contexts = {}  # Of the calls under way.

    def add_generic_rpc_handlers(self, handlers):
        self._handlers += handlers

    def add_registered_method_handlers(self, service, handlers):
        """The generic ones have them too."""

    def add_insecure_port(self, address):
        self._address = address
        return int(address.rpartition(":")[2])

    async def start(self):
        self._network.servers[self._address] = self
        self.process.at_exit[self._close] = None

    async def stop(self, grace):
        if self.process.alive:
            del self.process.at_exit[self._close]
            self._close()

    def _close(self):
        del self._network.servers[self._address]
        for context in list(self.contexts):
            context.reset()

    def accept(self, call, answers):
        details = types.SimpleNamespace(method=call.method)
        handler = next(filter(None, (h.service(details) for h in self._handlers)))
        return _Context(self, call, answers, handler.stream_unary or handler.stream_stream)


class _Context:
    """The server's end of a call. No one hears the answer to a copy."""

    def __init__(self, server, call, answers, handle):
        self._server, self._call, self._answers, self._handle = server, call, answers, handle
        self._requests, self._arrived = collections.deque(), asyncio.Event()
        self._task, self._done, self._cancelled = None, False, False
        server.contexts[self] = None
        self._on_loop(self._begin)

    def feed(self, messages):
        self._requests += messages
        self._on_loop(self._arrived.set)

    def hang_up(self):
        if not self._done:
            self._cancelled = True
            self._on_loop(lambda: self._task.cancel())

    def reset(self):
        self.hang_up()
        if self._answers:
            self._call.downlink.signal(self._call.end, _Code.UNAVAILABLE, "Socket closed")

    def _on_loop(self, action):
        if self._server.process.alive and not self._server.loop.is_closed():
            self._server.loop.call_soon_threadsafe(action)

    def _begin(self):
        self._task = self._server.loop.create_task(self._run())

    async def _run(self):
        try:
            reply = await self._handle(None, self)
            self._send(self._call.end, _Code.OK, "", reply)
        except grpc.aio.AbortError:
            pass
        except Exception as error:
            if self._server.process.alive:
                scheduler.fail(error)
        finally:
            self._done = True
            del self._server.contexts[self]

    def _send(self, deliver, *message):
        if self._answers and not self._cancelled:
            self._call.downlink.send(deliver, *message)

    # The rest is gRPC's interface.

    async def read(self):
        while not self._requests:
            self._arrived.clear()
            await self._arrived.wait()
        return grpc.aio.EOF if self._requests[0] is END else self._requests.popleft()

    async def write(self, reply):
        self._send(self._call.receive, reply)
        await asyncio.sleep(latency() if scheduler.process else 0)

    async def abort(self, code, details):
        self._send(self._call.end, code, details)
        raise grpc.aio.AbortError

    def done(self):
        return self._done

    def cancelled(self):
        return self._cancelled

    def time_remaining(self):
        return self._call.deadline and max(0.0, self._call.deadline - scheduler.now)

    def invocation_metadata(self):
        return self._call.metadata

    def peer(self):
        return "simulated"
