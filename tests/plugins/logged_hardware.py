"""A hardware: this machine, with a log of the files that it times."""

from pathlib import Path

import qpipe
from qpipe.hardware.local import LocalHardware


@qpipe.register_hardware("logged")
class LoggedHardware(LocalHardware):
    def benchmark_models(self, sessions, inputs, seconds):
        with Path("timed.log").open("a") as log:
            log.writelines(f"{session.runtime} {session.path.parent.name}\n" for session in sessions)
        return super().benchmark_models(sessions, inputs, seconds)
