"""Calls between processes, and what happens to their messages on the way."""

import collections

import grpc

from simulator.faults import TIMEOUT
from simulator.scheduler import Signal, scheduler

_Code = grpc.StatusCode
END = None  # The last message of a client's stream.

_LEAST_SECONDS, _MOST_SECONDS = 0.0001, 0.002
# Like a proxy, the network may deliver a call whose client is long gone. It hangs up after this.
_LINGER_SECONDS = 1.0


def latency():
    return scheduler.random.uniform(_LEAST_SECONDS, _MOST_SECONDS)


class Network:
    def __init__(self, faults):
        self.faults = faults
        self.servers = {}  # By address.


class Link:
    """One direction of a call. It keeps the order of its messages."""

    def __init__(self, call, what):
        self._call, self._what = call, what
        self._clear_at, self._lost, self._late = 0.0, False, False

    def send(self, deliver, *message):
        faults, what = self._call.network.faults, self._what
        faults.may_stop_process()
        if self._lost or faults.strikes(f"lost {what}", TIMEOUT):
            self._lost = True
        elif faults.strikes(f"cut {what}", 0):
            self._lost = True
            self.signal(self._call.end, _Code.UNAVAILABLE, "the connection was reset")
        else:
            if fault := faults.strikes(f"late {what}"):
                self._clear_at, self._late = max(self._clear_at, fault.start + fault.seconds), True
            self.signal(deliver, *message)

    def signal(self, deliver, *message):
        """What the operating system sends, which no fault strikes."""
        self._clear_at = max(self._clear_at, scheduler.now + latency())
        scheduler.at(self._clear_at, deliver, *message)

    def hang_up(self, deliver):
        self._clear_at += _LINGER_SECONDS * self._late
        self.signal(deliver)


class Call(grpc.RpcError):
    """The client's end. As in gRPC, one object is the future, the replies and the error."""

    def __init__(self, network, address, method, parse, timeout, metadata):
        self.network, self.address, self.method, self.metadata = network, address, method, metadata
        self.deadline = None if timeout is None else scheduler.now + timeout
        self.downlink, self._uplink = Link(self, "reply"), Link(self, "request")
        self._parse, self._process = parse, scheduler.process
        self._sent, self._replies, self._status = [], collections.deque(), None
        self._changed, self._callbacks, self._was_cancelled = Signal(), [], False
        self._served = _Delivery(self, answers=True)
        self._process.at_exit[self.cancel] = None
        if timeout is not None:
            scheduler.at(self.deadline, self.end, _Code.DEADLINE_EXCEEDED, "Deadline Exceeded")
        scheduler.log(f"calls {method.rpartition('/')[2]} on {address}")

    def send(self, *messages):
        self._sent += messages
        self._uplink.send(self._served.deliver, messages)
        if messages[-1] is END and (fault := self.network.faults.strikes("doubled request")):
            copy = _Delivery(self, answers=False)
            scheduler.at(fault.start + fault.seconds, copy.deliver, self._sent)
            scheduler.at(fault.start + fault.seconds + _LINGER_SECONDS, copy.hang_up)

    def receive(self, reply):
        if self._status is None:
            self._replies.append(reply)
            self._changed.notify()

    def end(self, code, details, reply=None):
        if self._status is not None:
            return
        if reply is not None:
            self.receive(reply)
        self._status = code, details
        self._changed.notify()
        del self._process.at_exit[self.cancel]
        if code != _Code.OK:
            self._uplink.hang_up(self._served.hang_up)
        if self._process.alive:
            name = self.method.rpartition("/")[2]
            scheduler.log(f"  {name} on {self.address}: {code.name} {details}", self._process)
            if self._callbacks:
                scheduler.start_thread(self._process, self._call_back)

    def _call_back(self):
        while self._callbacks:
            self._callbacks.pop(0)(self)

    # The rest is gRPC's interface.

    def add_done_callback(self, callback):
        callback(self) if self.done() else self._callbacks.append(callback)

    def cancel(self):
        if self.done():
            return False
        self._was_cancelled = True
        self.end(_Code.CANCELLED, "Locally cancelled by application!")
        return True

    def cancelled(self):
        return self._was_cancelled

    def done(self):
        return self._status is not None

    def code(self):
        self._changed.wait_for(self.done)
        return self._status[0]

    def details(self):
        self._changed.wait_for(self.done)
        return self._status[1]

    def exception(self, timeout=None):
        if not self._changed.wait_for(self.done, timeout):
            raise grpc.FutureTimeoutError
        if self._was_cancelled:
            raise grpc.FutureCancelledError
        return None if self.code() == _Code.OK else self

    def result(self, timeout=None):
        if self.exception(timeout):
            raise self
        return self._parse(self._replies[0])

    def __iter__(self):
        return self

    def __next__(self):
        self._changed.wait_for(lambda: self._replies or self.done())
        if self._replies and not self._was_cancelled:
            return self._parse(self._replies.popleft())
        raise StopIteration if self.code() == _Code.OK else self


class _Delivery:
    """Takes a call to whichever server has the address when its first message arrives."""

    def __init__(self, call, answers):
        self._call, self._answers = call, answers
        self._context, self._begun = None, False

    def deliver(self, messages):
        call = self._call
        if not self._begun:
            self._begun = True
            if server := call.network.servers.get(call.address):
                self._context = server.accept(call, self._answers)
            elif self._answers:
                call.downlink.signal(call.end, _Code.UNAVAILABLE, "Connection refused")
        if self._context:
            self._context.feed(messages)

    def hang_up(self):
        if self._context:
            self._context.hang_up()
