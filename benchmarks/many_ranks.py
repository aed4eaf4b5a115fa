"""Measure hpctrain's own CPU time for each collective on many ranks, with a stand-in communicator.

No data is sent: one process plays rank 0, and the stand-in answers as if all ranks had done the
same. The figures leave out MPI's own time and the network. They show only how much our Python code
grows with the number of ranks.
"""

import argparse
import array
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from hpctrain.checkpoint import contents, layout
from hpctrain.checkpoint.state import take_apart
from hpctrain.embeddings.messages import exchange_arrays
from hpctrain.exchange import Route
from hpctrain.guard.internals import GuardInternals
from hpctrain.guard.protocol import calls, header, members
from hpctrain.guard.reports import Reports
from hpctrain.guard.watchdog import diagnosis
from hpctrain.runs.folder import RunFolder
from hpctrain.storage import files

RANKS = (2, 64, 1024, 4096)
TARGET_RANKS, TARGET_MILLISECONDS = 1024, 1.0
IDS = 4096  # A rank asks for this many rows in an exchange, from all ranks evenly.


class StandInCommunicator:
    rank = 0

    def __init__(self, size):
        self.size = size

    def Ialltoall(self, sent, received):
        received[:] = sent

    def Ialltoallv(self, sent, received):
        for numbers in (*sent[1], *received[1]):  # mpi4py converts these lists too.
            array.array("i", numbers)
        received[0][:] = sent[0]

    def Iallgather(self, mine, received):
        np.asarray(received).reshape(self.size, -1)[:] = memoryview(mine)

    def Iallgatherv(self, mine, received):
        self.Iallgather(mine, received[0])

    def Iallreduce(self, *_):
        pass


def finish(transfer):
    try:
        while True:
            next(transfer)
    except StopIteration as finished:
        return finished.value


def cases(size):
    """Return the calls to time. Those of the first dict are exchanges, which have the target."""
    comm = StandInCommunicator(size)

    def call(made):
        return finish(made.plan(comm, header.unpack(made.header)))

    boundaries = SimpleNamespace(size=size, transport=SimpleNamespace(call=call))
    guard = SimpleNamespace(rank=0, size=size, internals=GuardInternals(None, boundaries))
    ids = np.arange(IDS)
    owners, rows = ids * size // IDS, np.zeros((IDS, 16), np.float32)
    route, counts = Route(guard, ids, owners), np.bincount(owners, minlength=size)
    ends, pieces, reports = np.arange(IDS + 1), np.split(ids, size), Reports()

    def report():
        reports.add([("loss", "mean", 0.5)], 32)
        finish(reports.combine(comm, bool(reports.flags & header.NEW_NAMES)))

    exchanges = {
        "ids to their owners": lambda: Route(guard, ids, owners),
        "rows in reply": lambda: route.reply(rows),
        "neighbour lists in reply": lambda: route.reply_lists(ends, ids),
        "rows of two tables": lambda: exchange_arrays(guard, [(rows, counts)] * 2, None),
    }
    return exchanges, {
        "alltoall() of a list of arrays": lambda: call(calls.alltoall(pieces, size)),
        "allgather() of an array": lambda: call(calls.allgather(ids[:4])),
        "allgather() of an object": lambda: call(calls.allgather({"loss": 0.5})),
        "allreduce() of a Python number": lambda: call(calls.allreduce(0.5, "sum")),
        "report()": report,
    }


def occasional_cases(size, folder):
    """Return the work that is done at a start, a save or a failure, and for result.json."""
    comm = StandInCommunicator(size)
    weights = np.broadcast_to(np.float32(0), (1 << 14, 1 << 10))  # 16 of these make 1 GiB.
    parts = take_apart([weights] * 16)
    receipts = {layout.rank_file(rank): files.receipt_of(Path(__file__)) for rank in range(size)}
    timings = [{"host": "node", "seconds": {"step": 1 / 3, "wait": 1 / 7}}] * size
    everyone = [
        diagnosis.RankStatus(rank, f"node{rank // 8}", "waiting" if rank % 2 else "outside")
        for rank in range(size)
    ]

    def manifest():
        pieces = contents.spread(parts.arrays, size)
        content = {"kind": layout.KIND, "format": 1, "pieces": pieces, "files": receipts}
        files.write_manifest(folder, content)
        files.read_manifest(folder, layout.KIND, 1)

    def diagnose():
        seconds, culprits = diagnosis.find_stall(everyone, 60)
        diagnosis.explain_stall(everyone, culprits, seconds, 60)

    return {
        "start: hosts and cores": lambda: finish(members.gather(comm, 0)),
        "a manifest, written and read": manifest,
        "result.json": lambda: RunFolder(folder).write_result("", {}, ranks=size, timings=timings),
        "the diagnosis of a stall": diagnose,
    }


def milliseconds(call, times):
    """Return the median CPU time of a call, over 7 batches."""
    call()
    batches = []
    for _ in range(7):
        start = time.thread_time()
        for _ in range(times):
            call()
        batches.append((time.thread_time() - start) / times * 1e3)
    return float(np.median(batches))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=RANKS, help="powers of 2")
    sizes, figures = parser.parse_args().ranks, {}
    for size in sizes:
        exchanges, others = cases(size)
        for name, call in (exchanges | others).items():
            figures.setdefault(name, {})[size] = milliseconds(call, 20)
        with tempfile.TemporaryDirectory() as folder:
            for name, call in occasional_cases(size, Path(folder)).items():
                figures.setdefault(name, {})[size] = milliseconds(call, 1)
    print("Milliseconds of hpctrain's own CPU time, with a STAND-IN communicator and no network")
    print(f"{'ranks':32}" + "".join(f"{size:9,}" for size in sizes))
    for name, row in figures.items():
        print(f"{name:32}" + "".join(f"{value:9.3f}" for value in row.values()))
    if TARGET_RANKS not in sizes:
        return
    slowest = max(figures[name][TARGET_RANKS] for name in exchanges)
    is_met = slowest < TARGET_MILLISECONDS
    print(
        f"the slowest exchange on {TARGET_RANKS:,} ranks takes {slowest:.2f} ms; the target is "
        f"under {TARGET_MILLISECONDS:g} ms: {'met' if is_met else 'MISSED'}"
    )
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
