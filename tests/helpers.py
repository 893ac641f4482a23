"""What several test modules share."""

import contextlib
import itertools
import sys
import tempfile
import textwrap
import time
import uuid
from unittest import mock

import psutil
from jupyter_client.manager import KernelManager
from nbclient import NotebookClient
from traitlets.config import Config


def run(lab, code, **options):
    """Run an indented cell whose first line is line 1, and return its result even if it fails."""
    options.setdefault("timeout", 120)
    return lab.run(textwrap.dedent(code).lstrip("\n"), check=False, **options)


def passes(lab, code, **options):
    result = run(lab, code, **options)
    assert not result.findings, "\n".join(finding.message for finding in result.findings)
    return result


def fails(lab, code, kind, **options):
    """The first finding of a cell that must fail, after which the lab must work."""
    result = run(lab, code, **options)
    assert not result.ok
    assert result.findings[0].kind == kind, result.findings[0].message
    assert [f.kind for f in result.findings if f.kind == "hazard"] == []
    assert_healthy(lab)
    return result.findings[0]


def assert_healthy(lab):
    passes(lab, "probe = torch.tensor([rank + 1.0], device=device); dist.all_reduce(probe)")
    size = lab.world_size
    assert lab["probe.item()"] == [size * (size + 1) / 2] * size


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


def alive(processes):
    def running(process):
        with contextlib.suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if running(process)]


def notebook_client(notebook):
    """On Unix sockets, since another test may take the TCP ports that Jupyter has picked."""
    address = f"{tempfile.gettempdir()}/kernel-{uuid.uuid4().hex[:12]}"
    config = Config(KernelManager={"transport": "ipc", "ip": address})
    return NotebookClient(notebook, config=config)


class Kernel:
    """A real Jupyter kernel, whose outputs are kept as a front end would keep them."""

    def __init__(self, folder, prefix=()):
        # Unix sockets also reach a kernel that `prefix` puts in a network namespace.
        self.manager = KernelManager(transport="ipc", ip=str(folder / "kernel"))
        self.manager.kernel_spec.argv[:1] = [*prefix, sys.executable]
        self.manager.start_kernel(cwd=str(folder))
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)
        self.process = psutil.Process(self.manager.provisioner.pid)
        self.outputs, self.seen, self.prompts = [], [], []

    def run(self, code, *, answers=None, watch=None):
        """The cell's final text. `watch` is called with each text that is shown on the way."""
        self.outputs, self.seen, self.prompts = [], [], []
        pending = list(answers or ())

        def on_output(message):
            kind, content = message["msg_type"], message["content"]
            if kind == "update_display_data":
                for output in self.outputs:
                    if output.get("transient") == content["transient"]:
                        output["data"] = content["data"]
            elif kind in ("stream", "display_data", "execute_result", "error"):
                self.outputs.append(dict(content))
            else:
                return
            self.seen.append(content)
            if watch:
                watch(_text(content))

        def on_input(message):
            self.prompts.append(message["content"]["prompt"])
            self.client.input(pending.pop(0))

        reply = self.client.execute_interactive(
            textwrap.dedent(code).lstrip("\n"),
            output_hook=on_output,
            stdin_hook=on_input,
            allow_stdin=answers is not None,
            stop_on_error=False,
            timeout=200,
        )
        self.status = reply["content"]["status"]
        return "".join(map(_text, self.outputs))

    def ok(self, code, **options):
        text = self.run(code, **options)
        assert self.status == "ok", text
        return text

    def error(self, code, **options):
        text = self.run(code, **options)
        assert self.status == "error", text
        return text

    def shown(self, mime):
        return [output["data"][mime] for output in self.outputs if mime in output.get("data", {})]

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=not self.manager.is_alive())


def _text(output):
    if "traceback" in output:
        return "\n".join(output["traceback"]) + "\n"
    plain = output.get("data", {}).get("text/plain")
    return output.get("text") or (f"{plain}\n" if plain else "")


@contextlib.contextmanager
def after_sending(lab, name, act, nth=1):
    """Call `act` once the notebook has sent the ranks its nth request of this name.

    A recovery sends prepare_abort, stop, poll to any new rank, resume, and submit for the rebuild.
    """
    cluster, count = lab._session.cluster, itertools.count(1)
    send = cluster.send

    def sending(ranks, sent, *args, **options):
        send(ranks, sent, *args, **options)
        if sent == name and next(count) == nth:
            act()

    with mock.patch.object(cluster, "send", sending):
        yield


def files_in(folder):
    """All that a run could change there."""
    return {
        path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }
