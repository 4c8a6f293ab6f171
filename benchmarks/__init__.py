"""Side-by-side measurements against peers. Run them from the repository's root with `python -m benchmarks.NAME`."""

import logging
import os
import warnings

from qpipe._utils.allocator import retain_freed_memory  # importing qpipe also turns off its dependencies' telemetry

# The peers must not send telemetry or install packages.
os.environ.update(NNCF_CI="1", YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
retain_freed_memory()  # as the command line does; the peers get the same allocator settings
