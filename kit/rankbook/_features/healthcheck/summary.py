"""What `rankbook check` has found so far: printed as it comes, and kept for --json."""

import re
import textwrap
from collections.abc import Sequence
from typing import Any

from rankbook._core.text import columns
from rankbook._features.healthcheck.spec import Attempt

# The parts of --json, which docs/check.md promises to scripts.
_KEYS = ("ok", "summary", "backend", "versions", "machines", "notes", "stages", "retries")
_MACHINE_KEYS = ("machine", "host", "interface", "devices", "versions")


class CheckSummary:
    def __init__(self, quiet: bool) -> None:
        self.quiet = quiet
        self.stage = "loading"
        # None until the check has ended.
        self.ok: bool | None = None
        self.summary = self.backend = ""
        self.versions: dict[str, str] = {}
        self.machines: list[dict[str, Any]] = []
        self.notes: list[str] = []
        self.stages: list[dict[str, Any]] = []
        self.retries: list[dict[str, Any]] = []

    def take(self, event: str, **fields: Any) -> None:
        text = getattr(self, f"_on_{event}")(**fields)
        if text and not self.quiet:
            print(text, flush=True)

    def fail(self, text: str) -> None:
        self.take("stage", name=self.stage, ok=False, text=text)
        self.take("end", ok=False, text=f"Failed at the {self.stage} stage.")

    def json(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _KEYS}

    def _on_step(self, name: str, seconds: float) -> None:
        self.stage = name

    def _on_versions(self, versions: dict[str, str]) -> str:
        self.versions = versions
        return ", ".join(f"{name} {version}" for name, version in versions.items())

    def _on_note(self, text: str) -> str:
        self.notes.append(text)
        return text

    def _on_machines(self, machines: list[dict[str, Any]]) -> str:
        self.machines = [{key: info[key] for key in _MACHINE_KEYS} for info in machines]
        rows = [("rank", "machine", "device", "interface")]
        for info in machines:
            name = f"{info['machine']} ({info['host']})" if len(machines) > 1 else "0"
            for device in info["devices"]:
                rows.append((str(len(rows) - 1), name, device, info["interface"] or "default"))
        return f"\n{columns(rows)}"

    def _on_attempt(self, **fields: Any) -> str:
        number, backend, device, env, only_pairs = Attempt(**fields)
        parts = [f"{backend} on {device}", *(f"with {name}={env[name]}" for name in env)]
        heading = ", ".join([*parts, "pair by pair"] if only_pairs else parts)
        if number == 1:
            self.backend = backend
            return f"\n{heading}"
        self.retries.append(
            {"backend": backend, "env": env, "only_pairs": only_pairs, "stages": []}
        )
        return f"\nAgain: {heading}"

    def _on_stage(
        self, name: str, ok: bool, text: str, ranks: Sequence[int] = (), pairs: Sequence[Any] = ()
    ) -> str:
        stages = self.retries[-1]["stages"] if self.retries else self.stages
        stages.append({"name": name, "ok": ok, "text": text, "ranks": ranks, "pairs": pairs})
        lines = [part for line in text.splitlines() for part in _wrap(line)]
        head = f"  {'ok' if ok else 'FAILED':6}  {name:14}  "
        return (head + ("\n" + " " * len(head)).join(lines)).rstrip()

    def _on_end(self, ok: bool, text: str) -> str:
        self.ok, self.summary = ok, text
        return f"\n{text}"


def _wrap(line: str) -> list[str]:
    """Flags, addresses and durations stay in one piece."""
    glued = re.sub(r"(?<=\d) (?=s\b)", "\0", line)
    parts = textwrap.wrap(glued, 72, break_on_hyphens=False, break_long_words=False)
    return [part.replace("\0", " ") for part in parts]
