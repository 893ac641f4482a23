"""Where a machine's part in `rankbook check` begins, as the leader of its own process group."""

import json
import os
import signal
import sys
import traceback

from rankbook._features.healthcheck.spec import Spec


def main() -> None:
    events = os.dup(1)
    # What a backend prints must not end up among the events.
    os.dup2(2, 1)
    try:
        # Only now, since it loads torch, which may hang or print.
        from rankbook._features.healthcheck.machine import MachineCheck

        MachineCheck(Spec(**json.loads(sys.argv[1])), events).run()
    except BaseException:
        traceback.print_exc()
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
