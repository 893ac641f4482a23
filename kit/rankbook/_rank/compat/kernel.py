"""The hooks of ipykernel that its documentation does not promise."""

import sys
from collections.abc import Callable
from typing import Any

from ipykernel.iostream import OutStream

from rankbook._rank.compat import probes
from rankbook._rank.compat.patches import patch

Message = dict[str, Any]


def attach(
    kernel: Any,
    on_display: Callable[[Message], Message | None],
    before_client: Callable[[], None],
    after_client: Callable[[], None],
) -> None:
    """Hook displays, and each job that `lab.client` sends."""
    probes.roots.kernel = kernel
    hook = kernel.shell.displayhook
    if not hasattr(hook, "semicolon_at_end_of_expression"):  # IPython 7
        hook.semicolon_at_end_of_expression = lambda code: code.rstrip().endswith(";")
    if probes.supports("displays"):
        kernel.shell.display_pub.register_hook(on_display)
    if probes.supports("client output"):
        _serve_client(kernel, before_client, after_client)


def serve_control(kernel: Any, kind: str, handle: Callable[[Any, Any, Message], None]) -> None:
    """Handle the control messages of a kind as they arrive.

    ipykernel would make a task for each and publish two statuses, which would double its cost.
    """
    kernel.control_handlers[kind] = handle
    if not probes.supports("quick control"):
        return
    usual, session, mark = kernel.dispatch_control, kernel.session, f'"{kind}"'.encode()

    def dispatch_control(frames: list[Any]) -> Any:
        try:
            ident, parts = session.feed_identities(frames, copy=False)
            if mark not in parts[1].bytes:
                return usual(frames)
            handle(kernel.control_stream, ident, session.deserialize(parts, copy=False))
        except Exception:
            kernel.log.exception("A control message could not be handled.")
        return None

    patch("kernel", "dispatch_control", dispatch_control, kernel)


def _serve_client(kernel: Any, before: Callable[[], None], after: Callable[[], None]) -> None:
    streams = [
        OutStream(kernel.session, kernel.iopub_socket, name, watchfd=False)
        for name in ("stdout", "stderr")
    ]
    enter, leave = kernel.pre_handler_hook, kernel.post_handler_hook

    def serve_client() -> None:
        enter()
        sys.stdout, sys.stderr = streams
        before()
        for stream in streams:
            stream.set_parent(kernel.get_parent("shell"))

    def serve_lab() -> None:
        for stream in streams:
            stream.flush()
        after()
        leave()

    patch("kernel", "pre_handler_hook", serve_client, kernel)
    patch("kernel", "post_handler_hook", serve_lab, kernel)
