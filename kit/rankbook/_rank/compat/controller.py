"""The insides of ipyparallel's controller, which starts before torch is imported."""

from typing import Any


def stop_monitoring_control(app: Any) -> None:
    """The hub would be sent a copy of each of rankbook's messages, only to drop it.

    If pyzmq renames this list, the copies are sent, and only speed is lost.
    """
    for queue in app.children:
        if getattr(queue, "name", "") == "ControlScheduler":
            getattr(queue, "_mon_connects", []).clear()
