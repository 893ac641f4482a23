"""The processes beside the ranks. Each leaves a JSON file in the lab's folder once it is up."""

import importlib
import importlib.util
import json
import logging
import signal
import socket
from pathlib import Path
from typing import Any

from rankbook._core.devices import BACKENDS, DEVICE_TYPES, Machine
from rankbook._core.protocol import ServerSpec
from rankbook._rank.compat.controller import stop_monitoring_control
from rankbook._rank.launch import startup


def controller(spec: ServerSpec) -> None:
    from ipyparallel.controller.app import IPController

    # Its queues are threads, and without one of them the ranks would just be silent.
    startup.Alarm(spec)
    # The heart monitor ignores --log-level, and its lines would lead every report of a failure.
    logging.disable(logging.INFO)
    app = IPController.instance()
    app.initialize(
        [
            f"--profile-dir={spec['folder']}",
            f"--IPController.engine_ip={spec['address']}",
            "--IPController.client_ip=127.0.0.1",
            "--IPController.monitor_ip=127.0.0.1",
            f"--IPController.enable_curve={spec['shared']}",
            "--location=127.0.0.1",
            "--usethreads",
            "--nodb",
            "--log-level=ERROR",
            "--IPController.broadcast_scheduler_depth=0",
            "--IPController.registration_timeout=600",
            # The hub unregisters an engine for good when it misses beats, as a busy one does.
            # The fork server reports deaths instead.
            "--HeartMonitor.period=1500",
            f"--HeartMonitor.max_heartmonitor_misses={2**62}",
        ]
    )
    stop_monitoring_control(app)
    files = app.client_json_file, app.engine_json_file
    folder = Path(app.profile_dir.security_dir)
    _publish(spec, "controller", [json.loads((folder / file).read_text()) for file in files])
    app.start()


def store(spec: ServerSpec) -> None:
    """Host torch's store outside the ranks, so that it outlives any of them."""
    import torch.distributed as dist

    # If TCPStore opens its own socket, it listens on every interface. A bound socket also ends the
    # race for a free port.
    assert spec["address"]
    listener = socket.create_server((spec["address"], 0))
    port = listener.getsockname()[1]
    descriptor = listener.detach()
    server = dist.TCPStore(
        spec["address"], port, None, True, wait_for_workers=False, master_listen_fd=descriptor
    )
    _publish(spec, "store", server.port)
    while True:
        signal.pause()


def probe(spec: ServerSpec) -> None:
    _publish(spec, "probe", look_at_machine())


def look_at_machine() -> Machine:
    """Count devices, in a process of its own: forking is unsafe afterwards."""
    import torch
    import torch.distributed as dist

    accelerators = {}
    for device in DEVICE_TYPES.values():
        if device.name == "cpu":
            continue
        if device.package:
            if importlib.util.find_spec(device.package) is None:
                continue
            importlib.import_module(device.package)
        module = torch.get_device_module(device.name)
        accelerators[device.name] = module.device_count() if module.is_available() else 0
    backends = [name for name in BACKENDS if dist.is_backend_available(name)]
    return Machine(accelerators, backends)


def _publish(spec: ServerSpec, name: str, value: Any) -> None:
    draft = Path(spec["folder"], f"{name}.draft")
    draft.touch(0o600)
    draft.write_text(json.dumps(value))
    draft.rename(draft.with_suffix(".json"))
