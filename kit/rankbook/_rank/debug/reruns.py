"""What a rank remembers of its scripts: the variables that they replaced, and how they ended."""

import re
import sys
import traceback
from collections.abc import Container, Mapping
from typing import Any

from rankbook._rank import errors, stacks
from rankbook._rank.debug.settings import Changes

_SECOND_TIME = re.compile(
    r"already|twice|only .*once|more than once|multiple times|duplicate|restart|re-?initiali",
    re.IGNORECASE,
)


class Reruns:
    def __init__(self, namespace: dict[str, Any], reserved: Container[str]) -> None:
        self.namespace, self.reserved = namespace, reserved
        self.changes = Changes()
        # For each variable of a script, the id of its value: holding that would defeat `del`.
        self.given: dict[str, int] = {}
        # The user's values of those names.
        self.replaced: dict[str, Any] = {}
        # The modules that scripts have imported, and the runs that have passed.
        self.imported: set[str] = set()
        self.passed: list[object] = []
        self.count = 0

    def share(self, variables: Mapping[str, Any]) -> None:
        """Make a script's globals the rank's variables."""
        for name, value in variables.items():
            if name.startswith("__") or name in self.reserved:
                continue
            if name in self.namespace and id(self.namespace[name]) != self.given.get(name):
                self.replaced[name] = self.namespace[name]
            self.namespace[name], self.given[name] = value, id(value)

    def restore(self) -> None:
        """What a cell has assigned since the script is newer, and stays."""
        for name, value in self.replaced.items():
            if name not in self.namespace or id(self.namespace[name]) == self.given[name]:
                self.namespace[name] = value
            del self.given[name]
        self.replaced = {}
        self.changes.undo()

    def may_explain(self, error: Exception, run: object) -> bool:
        """Whether an error may come from state that an earlier script left behind."""
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        part = stacks.owner(frame.f_code.co_filename)
        if not self.count or part == "kit" or errors.is_transport_error(error):
            return False
        name = frame.f_globals.get("__name__", "")
        package = name.partition(".")[0]
        in_library = name in self.imported and package not in ("torch", *sys.stdlib_module_names)
        said = "".join(traceback.format_exception_only(error))
        return run in self.passed or in_library or bool(_SECOND_TIME.search(said))
