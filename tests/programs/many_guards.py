"""Opens 5,000 guards, and checks that they leave no memory, files or threads behind."""

import time

import numpy as np
import psutil
import torch.distributed  # noqa: F401  With it, each guard also watches torch's collectives.

from hpctrain import Guard


def usage_after(openings):
    for _ in range(openings):
        with Guard() as guard:
            guard.report({"x": 1})
    time.sleep(0.5)  # The timers' threads have been cancelled, and end by themselves.
    process = psutil.Process()
    return np.array([process.memory_info().rss, process.num_fds(), process.num_threads()])


before = usage_after(200)
memory, descriptors, threads = grown = usage_after(5000) - before
assert memory < 4 << 20, grown  # A communicator that is never freed would cost 16 kB each time.
assert descriptors <= 0 and threads <= 1, grown  # A thread may still be ending.
