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
    """Hear of displays, and of each job that `lab.client` sends."""
    probes.roots.kernel = kernel
    hook = kernel.shell.displayhook
    if not hasattr(hook, "semicolon_at_end_of_expression"):  # IPython 7
        hook.semicolon_at_end_of_expression = lambda code: code.rstrip().endswith(";")
    if probes.supports("displays"):
        kernel.shell.display_pub.register_hook(on_display)
    if probes.supports("client output"):
        _serve_client(kernel, before_client, after_client)
    if probes.supports("quiet control"):
        publish = kernel._publish_status

        def publish_status(status: str, channel: str, parent: Any = None) -> None:
            # Nobody listens, and two more messages a request would double the cost of a cell.
            if channel != "control":
                publish(status, channel, parent)

        patch("kernel", "_publish_status", publish_status, kernel)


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
