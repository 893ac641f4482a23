"""Real JupyterLab on loopback, driven through Chromium.

def test_sum(open_notebook):
    notebook = open_notebook("1 + 1")  # Cell sources, or the Path of a notebook.
    notebook.run_all()
    assert "2" in notebook.output(0).inner_text()
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import nbformat
import psutil
import pytest
from playwright.sync_api import sync_playwright

BROWSERS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
SETTINGS = {
    "@jupyterlab/apputils-extension:notification": {"fetchNews": "false", "checkForUpdates": False},
    # Cells out of view would otherwise be missing from the page.
    "@jupyterlab/notebook-extension:tracker": {"windowingMode": "none"},
}
PANEL = "jupyterapp.shell.currentWidget"
RUN_IS_OVER = """() => {
    const all = [...jupyterapp.shell.currentWidget.content.model.cells]
    const cells = all.filter(cell => cell.type === "code" && cell.sharedModel.source.trim())
    const stops = cell => !cell.getMetadata("tags")?.includes("raises-exception")
        && cell.outputs.toJSON().some(output => output.output_type === "error")
    return cells.every(cell => cell.executionCount) || cells.some(stops)
}"""


class Server(NamedTuple):
    url: str
    token: str
    root: Path


class Notebook:
    """A notebook that is open in JupyterLab. Cells are counted from 0, code cells only."""

    def __init__(self, page, path):
        self.page = page
        self.path = path

    def command(self, name, **args):
        """Run a JupyterLab command, without waiting for it to end."""
        self.page.evaluate("([n, a]) => { jupyterapp.commands.execute(n, a) }", [name, args])

    def run_all(self, *, check=True):
        """Run All, and wait for its end. With `check`, a cell that raised fails the test."""
        self.page.evaluate(
            "async () => { await jupyterapp.commands.execute('notebook:run-all-cells') }"
        )
        # The command returns at the first error, and the kernel is idle for a moment after each.
        self.page.wait_for_function(RUN_IS_OVER)
        self.wait_idle()
        if check:
            assert self.errors() == []

    def wait_idle(self):
        self.page.wait_for_function(f"{PANEL}?.sessionContext?.kernelDisplayStatus === 'idle'")

    def errors(self):
        """The exceptions that cells ended with, as text."""
        cells = self.page.evaluate(f"{PANEL}.content.model.toJSON().cells")
        outputs = [output for cell in cells for output in cell.get("outputs", [])]
        return [f"{o['ename']}: {o['evalue']}" for o in outputs if o["output_type"] == "error"]

    def output(self, cell):
        """A locator for a cell's output area."""
        return self.page.locator(".jp-CodeCell").nth(cell).locator(".jp-Cell-outputArea")

    def plot(self, cell):
        """A locator for the first plotly figure of a cell, once it is drawn."""
        self.output(cell).scroll_into_view_if_needed()
        plot = self.output(cell).locator(".js-plotly-plot").first
        plot.locator(".main-svg").first.wait_for()
        return plot


def listens(process):
    """The server logs its address a moment before it listens there."""
    return any(c.status == "LISTEN" for c in psutil.Process(process.pid).net_connections())


@pytest.fixture(scope="session")
def chromium():
    if path := next(filter(None, map(shutil.which, BROWSERS)), None):
        return path
    stop = pytest.fail if os.environ.get("CI") else pytest.skip
    return stop(f"Browser tests need one of these on PATH: {', '.join(BROWSERS)}.")


# Playwright keeps an event loop running in this thread, which other modules' tests must not meet.
@pytest.fixture(scope="module")
def browser(chromium):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def runtime():
    """The kernels' sockets are in here, and a socket's path must be short."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture(scope="module")
def jupyter(chromium, runtime, tmp_path_factory):
    home = tmp_path_factory.mktemp("jupyter")
    root = home / "root"
    root.mkdir()
    for plugin, values in SETTINGS.items():
        file = home / "settings" / f"{plugin.replace(':', '/')}.jupyterlab-settings"
        file.parent.mkdir(parents=True)
        file.write_text(json.dumps(values))
    folders = {
        "IPYTHONDIR": "ipython",
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_RUNTIME_DIR": runtime,
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
    }
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"),
        *("--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"),
        "--LabApp.extension_manager=readonly",
        # Another test may take the TCP ports that Jupyter has picked, before the kernel does.
        "--KernelManager.transport=ipc",
    ]
    env = os.environ | {name: str(home / folder) for name, folder in folders.items()}
    log = home / "log"
    with log.open("w") as stream:
        process = subprocess.Popen(command, cwd=root, env=env, stdout=stream, stderr=stream)
    try:
        while "is running at" not in log.read_text() or not listens(process):
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)
        info = json.loads((runtime / f"jpserver-{process.pid}.json").read_text())
        yield Server(info["url"], info["token"], root)
    finally:
        process.terminate()
        process.wait()


@pytest.fixture
def open_notebook(browser, jupyter):
    """Open a new notebook of the given code cells, or a copy of a notebook without its outputs.

    Afterwards its kernel is shut down, and any request to another host fails the test.
    """
    context = browser.new_context(viewport={"width": 1280, "height": 1000})
    context.set_default_timeout(120_000)
    outside = []

    def refuse(route):
        outside.append(route.request.url)
        route.abort()

    context.route(lambda url: url.startswith("http") and not url.startswith(jupyter.url), refuse)

    def open_notebook(*cells, keep_outputs=False):
        if isinstance(cells[0], Path):
            content = nbformat.read(cells[0], as_version=4)
        else:
            content = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
            content.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        for cell in content.cells:
            if cell.cell_type == "code" and not keep_outputs:
                cell.update(outputs=[], execution_count=None)
        path = jupyter.root / f"{uuid.uuid4().hex[:8]}.ipynb"
        nbformat.write(content, path)
        page = context.new_page()
        page.goto(f"{jupyter.url}lab/workspaces/{path.stem}/tree/{path.name}?token={jupyter.token}")
        page.wait_for_function("window.jupyterapp")
        notebook = Notebook(page, path)
        notebook.wait_idle()
        page.evaluate("jupyterapp.shell.collapseLeft()")
        page.locator("#jupyterlab-splash").wait_for(state="detached")
        return notebook

    yield open_notebook
    for page in context.pages:
        page.evaluate("window.jupyterapp?.serviceManager.sessions.shutdownAll()")
    context.close()
    assert outside == []
