"""What goes wrong in a start is reported with its cause and a fix, never by a timeout."""

import os
import re
import subprocess
import sys
import textwrap
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from helpers import Kernel, assert_healthy, run

import rankbook
from rankbook._cluster import cluster, join_server, requirements
from rankbook._cluster.cluster import ClusterError

pytestmark = pytest.mark.broad

ROOT = Path(__file__).parents[2]
PIP = f"  {sys.executable} -m pip install"
each_method = pytest.mark.parametrize(
    "method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)]
)


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    """A folder ahead of site-packages, here and in every process that is started."""
    folder = tmp_path / "site"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    # A start that stays silent then fails its test, before pytest's own timeout ends it.
    monkeypatch.setattr(cluster, "START_TIMEOUT", 120)
    return folder


def pretend(site, name, version, *requires):
    """Make a distribution look installed."""
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    folder = site / f"{name}-{version}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("\n".join(lines))


def write(site, module, code):
    (site / f"{module}.py").write_text(textwrap.dedent(code))
    return [module]


def refusal(**options):
    with pytest.raises(ClusterError) as caught:
        rankbook.Lab(**{"ranks": 1, "device": "cpu"} | options).stop()
    return str(caught.value)


def test_old_and_missing_packages_are_named_together(site):
    pretend(site, "rankbook", "0.1.0", "ipyparallel>=9.2", "absent", "numpy")
    pretend(site, "ipyparallel", "8.8.0")
    assert refusal().splitlines() == [
        "rankbook needs ipyparallel>=9.2, but 8.8.0 is installed.",
        "rankbook needs absent, which is not installed.",
        "Run this:",
        f'{PIP} "ipyparallel>=9.2" "absent"',
    ]


def test_a_checkout_that_is_not_installed_is_checked_too(site, monkeypatch):
    monkeypatch.setattr(requirements, "__file__", ROOT / "kit/rankbook/_cluster/requirements.py")
    monkeypatch.setattr(metadata, "requires", lambda _: metadata.distribution("absent"))
    pretend(site, "ipyparallel", "8.8.0")
    assert "but 8.8.0 is installed" in refusal()


def test_what_is_not_demanded(site):
    declared = "jupyterlab>=999", "absent; extra == 'dev'", "nightly>=2.10", "odd>=1", "unlisted"
    declared += ("py-spy>=999",)
    pretend(site, "rankbook", "0.1.0", *declared)
    pretend(site, "nightly", "2.10.0a0+git1234")
    pretend(site, "odd", "unknown")
    write(site, "unlisted", "")
    with rankbook.Lab(1, device="cpu") as lab:
        assert_healthy(lab)


def test_a_notebook_is_told_whether_to_restart(site, tmp_path):
    pretend(site, "ipyparallel", "8.8.0")
    kernel = Kernel(tmp_path)
    try:
        text = kernel.error("import rankbook, sys; rankbook.start(1)")
        assert '\n  %pip install "ipyparallel>=' in text
        assert "needs no restart" in text
        assert kernel.ok("'torch' in sys.modules") == "False\n"
        text = kernel.error("import ipyparallel; rankbook.start(1)")
        assert "restart the kernel, which has already imported ipyparallel" in text
    finally:
        kernel.close()


def test_the_manual_asks_for_the_declared_versions():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    asked = re.findall(r'"(\w+>=[\d.]+)"', (ROOT / "docs" / "classroom.md").read_text())
    assert asked
    assert {*asked} <= {*declared}


@each_method
def test_a_preload_that_is_missing(method, monkeypatch):
    monkeypatch.setenv("RANKBOOK_START_METHOD", method)
    text = refusal(preload=["absent"])
    assert "could not start" in text.splitlines()[0]
    assert "No module named 'absent'\n'absent' could not be preloaded" in text
    assert text.endswith(f"{PIP} absent")


@each_method
@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("raise OSError('no driver')", "OSError: no driver\n'fault' could not be preloaded"),
        ("raise SystemExit(0)", "SystemExit: 0\n'fault' could not be preloaded"),
        ("import os; os.abort()", "Aborted"),
    ],
    ids=["raises", "exits", "aborts"],
)
def test_a_preload_that_fails(site, method, code, cause, monkeypatch):
    monkeypatch.setenv("RANKBOOK_START_METHOD", method)
    text = refusal(preload=write(site, "fault", code))
    assert cause in text
    assert "pip install" not in text


@pytest.mark.slow
def test_a_spawned_rank_that_cannot_import_its_engine(site, monkeypatch):
    monkeypatch.setenv("RANKBOOK_START_METHOD", "spawn")
    write(
        site, "sitecustomize", "import os, sys\nif 'RANK' in os.environ: sys.modules['tqdm'] = None"
    )
    text = refusal()
    assert text.startswith("Rank 0 could not start.")
    assert text.endswith(f"{PIP} tqdm")


BREAK = """
import threading
from ipyparallel.engine.app import IPEngine
from rankbook._rank import agent
from rankbook._rank.launch import engine

def broken(*args, **kwargs):
    raise OSError("the cause")

"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [
        "agent.Agent.__init__ = broken",
        "agent.Agent.poll = broken",
        "agent.Agent.submit = broken",
        "agent.Agent.submit = lambda self, *_: self.loop.add_callback(broken)",
        "agent.Agent.submit = lambda *_: threading.Thread(target=broken).start()",
    ],
    ids=["registration", "first request", "first job", "callback", "thread"],
)
def test_an_exception_that_ipyparallel_only_logs(site, fault):
    text = refusal(preload=write(site, "fault", BREAK + fault))
    assert text.startswith("Rank 0 ")
    assert text.endswith("OSError: the cause")
    assert text.count("Traceback") == 1


def test_an_ipyparallel_that_skips_the_hook(site):
    fault = BREAK + "engine._Engine.redirect_output = lambda *_: None"
    text = refusal(preload=write(site, "fault", fault))
    assert "without rankbook's hook" in text
    assert f'{PIP} "ipyparallel==' in text


def test_once_started_a_rank_outlives_such_exceptions(labs):
    lab = labs(2)
    code = """
        import logging, threading
        logging.getLogger("tornado").error("logged", exc_info=OSError())
        worker = threading.Thread(target=lambda: 1 / 0)
        worker.start()
        worker.join()
    """
    assert run(lab, code).ok
    assert_healthy(lab)


@pytest.mark.parametrize(
    ("service", "fault"),
    [
        ("controller", "import zmq.devices as d; d.ThreadMonitoredQueue.run = broken"),
        ("store", "import socket; socket.create_server = broken"),
        ("probe", "import torch; torch.cuda.is_available = broken"),
    ],
    ids=["a thread of the controller", "store", "probe"],
)
def test_a_service_that_fails(site, service, fault):
    write(site, "sitecustomize", f"def broken(*_): raise OSError('the cause')\n{fault}")
    text = refusal()
    assert text.startswith(f"The lab's {service} process could not start.")
    assert "OSError: the cause" in text


def test_a_start_that_loses_a_port_to_another_process_is_tried_again(site):
    fault = f"""
        import errno, pathlib, zmq
        bind, mark = zmq.Socket.bind, pathlib.Path({str(site / "lost")!r})
        def losing(*args):
            if not mark.exists():
                mark.touch()
                raise zmq.ZMQError(errno.EADDRINUSE)
            return bind(*args)
        zmq.Socket.bind = losing
    """
    write(site, "sitecustomize", fault)
    with rankbook.Lab(2, device="cpu") as lab:
        assert lab["rank"] == [0, 1]
    assert (site / "lost").exists()


def test_a_device_that_cannot_be_set(site):
    fault = """
        import torch
        def busy(device):
            raise RuntimeError("the device is busy")
        torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
        torch.cuda.set_device = busy
    """
    text = refusal(device="cuda", backend="gloo", preload=write(site, "fault", fault))
    assert "the device is busy\ncuda:0 cannot be used. Run `rankbook check`" in text


def test_the_machines_ipython_settings_do_not_reach_the_ranks(site):
    write(site, "ipython_config", "c.InteractiveShellApp.exec_lines = ['intruder = 1']")
    system = f"""
        from IPython.core import application
        application.SYSTEM_CONFIG_DIRS.append({str(site)!r})
    """
    with rankbook.Lab(1, device="cpu", preload=write(site, "system", system)) as lab:
        assert lab["'intruder' in globals()"] == [False]


def test_a_replacement_that_fails(site):
    fault = f"""
        import os, torch
        def seed(number):
            if os.path.exists({str(site / "broken")!r}):
                raise OSError("the cause")
        torch.manual_seed = seed
    """
    with rankbook.Lab(2, device="cpu", preload=write(site, "fault", fault)) as lab:
        run(lab, "kept = 1")
        (site / "broken").touch()
        (finding,) = run(lab, "import os; rank and os.abort()").findings
        assert re.search(r"(?s)Crash of rank 1.*Rank 1 could not start.*the cause", finding.message)
        assert run(lab, "print(kept)", on=0).stdout == {0: "1\n"}
        with pytest.raises(ClusterError, match=r"(?s)Rank 1 could not start.*the cause"):
            run(lab, "1")
        (site / "broken").unlink()
        assert lab["globals().get('kept')"] == [1, None]
        assert_healthy(lab)


class Launcher:
    """Runs `rankbook join` here, with a folder of its own ahead of site-packages."""

    def __init__(self, folder):
        folder.mkdir()
        self.folder, self.profile_dir = folder, ""
        self.environment = {"PYTHONPATH": f"{folder}{os.pathsep}{os.environ['PYTHONPATH']}"}

    def start(self, _):
        assert join_server.KEY_VARIABLE in self.environment
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self.process = subprocess.Popen(self.engine_cmd, env=os.environ | self.environment, **pipes)

    def refusals(self, **options):
        """What the notebook is told, and what `rankbook join` prints."""
        text = refusal(ranks=2, machines=2, address="127.0.0.1", launcher=self, **options)
        return text, self.process.communicate()[0]


def test_another_machine_with_an_old_package(tmp_path):
    launcher = Launcher(tmp_path / "theirs")
    pretend(launcher.folder, "ipyparallel", "8.8.0")
    for text in launcher.refusals():
        assert "but 8.8.0 is installed" in text
        assert f'{PIP} "ipyparallel>=' in text
    assert launcher.process.returncode == 1


def test_another_machine_that_cannot_preload(site, tmp_path):
    launcher = Launcher(tmp_path / "theirs")
    write(launcher.folder, "fault", "import absent")
    for text in launcher.refusals(preload=write(site, "fault", "")):
        assert f"{PIP} absent" in text


@pytest.mark.slow
def test_a_rank_that_fails_on_another_machine(tmp_path):
    launcher = Launcher(tmp_path / "theirs")
    write(launcher.folder, "sitecustomize", BREAK + "agent.Agent.__init__ = broken")
    text, _ = launcher.refusals()
    assert re.match(r"Rank 1 on \S+ could not start", text)
    assert text.endswith("OSError: the cause")


def test_a_launcher_whose_machine_never_connects(tmp_path, monkeypatch):
    monkeypatch.setattr(join_server, "LAUNCH_TIMEOUT", 1)
    launcher = Launcher(tmp_path / "theirs")
    write(launcher.folder, "sitecustomize", "import os; os._exit(1)")
    text, _ = launcher.refusals()
    assert text.startswith("1 machine did not connect to 127.0.0.1:")
