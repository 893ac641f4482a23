"""gloo as on a Mac, where a closed socket wakes no waiter (gloo/transport/uv/pair.cc).

Linux's gloo does wake, so here no socket of its own ever closes. An abort does nothing, and a copy
of each connection is parked in the lab's fork server, where it outlives a group or a dead rank.
"""

import contextlib
import os
import socket

import torch.distributed as dist

from rankbook._rank.recovery import sockets

# Descriptors that have been sent and not yet received stay open.
_in, _out = socket.socketpair(type=socket.SOCK_DGRAM)
_in.setblocking(False)
_out.setblocking(False)
_construct = dist.ProcessGroupGloo.__init__


def _park(descriptors):
    while True:
        with contextlib.suppress(OSError):
            return socket.send_fds(_in, [b"."], descriptors)
        # There is no more room, so the oldest go.
        with contextlib.suppress(BlockingIOError):
            for descriptor in socket.recv_fds(_out, 1, 253)[1]:
                os.close(descriptor)


def _parking(self, *args, **kwargs):
    existing = sockets.open_sockets()
    _construct(self, *args, **kwargs)
    for connection in sockets._connections(sockets.open_sockets() - existing):
        _park([connection.fileno()])


dist.ProcessGroupGloo.__init__ = _parking
sockets.disconnect = lambda *_: None
