"""The entry point of a deployment's child processes, which exit when their parent does.

Usage: `python -m fedunlearn.runtime.deployment.launcher PARENT_PID join|superlink|exec ARGUMENTS`
"""

import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

from fedunlearn.runtime.deployment.processes import exit_with_parent, handle_stop_signals


def main() -> None:
    """Run the program that the command line names, and import only what it needs."""
    parent_pid, program, *arguments = sys.argv[1:]
    exit_with_parent(int(parent_pid))
    sys.argv = [program, *arguments]
    if program == "exec":
        process = subprocess.Popen(arguments)
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        exit_code = process.wait()
        os.killpg(0, signal.SIGTERM)  # nginx's workers outlive a master that was killed
        sys.exit(exit_code)
    elif program == "join":
        from fedunlearn.runtime.deployment.node import join_deployment

        with handle_stop_signals():
            join_deployment(Path(arguments[0]), {}, partial(print, flush=True))
    else:
        from fedunlearn.runtime.deployment.link_state import run_superlink

        run_superlink(Path(sys.argv.pop(1)))


if __name__ == "__main__":
    main()
