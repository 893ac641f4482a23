"""Receiving from any source, which the guard cannot pair in advance and a cut does not free."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from rankbook._engine.flight import Stopped
from rankbook._engine.guard import Guard
from rankbook._records import Call, Channel, Slot


def await_sender(
    call: Call, guard: Guard, counts: Mapping[Channel, int], stopping: threading.Event
) -> int | None:
    """Wait until a member has a message for `call`. Returns one whose message does not fit.

    A buffer larger than the message is fine here: the receiver cannot know which will come.
    """
    channels = [call._slot.channel._replace(src=member) for member in call.members]
    slots = [Slot(channel, counts.get(channel, 0)) for channel in channels]
    pause = 1e-4
    while True:
        offers = {slot.channel.src: guard.peek(slot) for slot in slots}
        for sender, signature in offers.items():
            count, dtype, *_ = (signature or call._signature).split()
            if int(count) > call._count or dtype != call.dtype:
                return sender
        if any(offer is not None for offer in offers.values()):
            return None
        if stopping.wait(pause):
            raise Stopped
        pause = min(2 * pause, 0.005)


def on_spare_thread(wait: Callable[[], Any]) -> Any:
    """So that the cell's own thread can leave the wait."""
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(wait())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome.result()
