"""What `rankbook check` has found so far: printed as it comes, and kept for --json."""

import re
import textwrap
from typing import Any

Event = dict[str, Any]


def _wrap(line: str) -> list[str]:
    """Flags, addresses and durations stay in one piece."""
    glued = re.sub(r"(?<=\d) (?=s\b)", "\0", line)
    parts = textwrap.wrap(glued, 72, break_on_hyphens=False, break_long_words=False)
    return [part.replace("\0", " ") for part in parts]


class Report:
    def __init__(self, quiet: bool) -> None:
        self.quiet = quiet
        self.stage = "loading"
        self.data: dict[str, Any] = {"ok": None, "summary": "", "versions": {}, "machines": []}
        self.data |= {"notes": [], "stages": [], "retries": []}
        self._stages = self.data["stages"]

    @property
    def ok(self) -> bool | None:
        """None until the check has ended."""
        return self.data["ok"]  # type: ignore[no-any-return]

    def take(self, event: Event) -> None:
        fields = dict(event)
        text = getattr(self, f"_on_{fields.pop('event')}")(**fields)
        if text and not self.quiet:
            print(text, flush=True)

    def fail(self, text: str) -> None:
        self.take({"event": "stage", "name": self.stage, "ok": False, "text": text})
        self.take({"event": "end", "ok": False, "text": f"Failed at the {self.stage} stage."})

    def _on_step(self, name: str, seconds: float) -> None:
        self.stage = name

    def _on_versions(self, versions: dict[str, str]) -> str:
        self.data["versions"] = versions
        return ", ".join(f"{name} {version}" for name, version in versions.items())

    def _on_note(self, text: str) -> str:
        self.data["notes"].append(text)
        return text

    def _on_machines(self, machines: list[dict[str, Any]]) -> str:
        self.data["machines"] = machines
        rows = [("rank", "machine", "device", "interface")]
        for card in machines:
            name = f"{card['machine']} ({card['host']})" if len(machines) > 1 else "0"
            for device in card["devices"]:
                rows.append((str(len(rows) - 1), name, device, card["interface"] or "default"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "".join("\n" + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def _on_attempt(self, number: int, **setting: Any) -> str:
        if number > 1:
            self._stages = []
            self.data["retries"].append(setting | {"stages": self._stages})
        heading = f"{setting['backend']} on {setting['device']}"
        heading += "".join(f", with {name}={value}" for name, value in setting["env"].items())
        heading += ", pair by pair" if setting["only_pairs"] else ""
        return f"\n{'Again: ' if number > 1 else ''}{heading}"

    def _on_stage(self, name: str, ok: bool, text: str, **more: Any) -> str:
        stage = {"name": name, "ok": ok, "text": text, "seconds": None, "ranks": [], "pairs": []}
        self._stages.append(stage | more)
        lines = [part for line in text.splitlines() for part in _wrap(line)]
        head = f"  {'ok' if ok else 'FAILED':6}  {name:14}  "
        return (head + ("\n" + " " * len(head)).join(lines)).rstrip()

    def _on_end(self, ok: bool, text: str) -> str:
        self.data |= {"ok": ok, "summary": text}
        return f"\n{text}"
