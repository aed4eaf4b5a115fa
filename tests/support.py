"""Real jobs under a deadline, and reading what they leave behind."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = ROOT / "tests" / "programs"
DEADLINE = 180
# tools/with_mpi names another library than the environment's, and puts its mpirun on the PATH.
_PROGRAMS_OF_MPI = None if "MPI4PY_LIBMPI" in os.environ else str(Path(sys.executable).parent)
MPIRUN = shutil.which("mpirun", path=_PROGRAMS_OF_MPI) or shutil.which("mpirun")
IS_OPEN_MPI = bool(MPIRUN and Path(MPIRUN).with_name("ompi_info").exists())

ENVIRONMENT = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "I_MPI_THREAD_YIELD": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    # Probing for fast networks would add a second to every start.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader,tcp",  # Open MPI 5 takes version 4's name for shared memory.
    "OMPI_MCA_osc": "^ucx",
    "OMP_NUM_THREADS": "1",
    # If colorama is installed, numba would write an escape code to stdout as it exits.
    "NUMBA_DISABLE_ERROR_MESSAGE_HIGHLIGHTING": "1",
}


class Ended(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def messages(self):
        """What hpctrain said, one entry a message. Rules, [warn] and Abort lines are MPI's."""
        end = r"hpctrain: |\n-{20}|\n\[warn]|\nAbort\(|\Z"
        return re.findall(rf"(?s)hpctrain: (.*?)(?={end})", self.err)

    def succeeded(self):
        assert self.status == 0, self.out + self.err
        return self

    def only_message(self, status):
        """Check that the job ended with `status` and one message besides warnings; return it."""
        errors = [message for message in self.messages if not message.startswith("warning")]
        assert (self.status, len(errors)) == (status, 1), self.out + self.err
        return errors[0]


class Job:
    """A process that is ended, with all that it started, when its block is left."""

    def __init__(self, command, cwd=None, **environment):
        self._out, self._err = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        # A killed mpirun leaves files that are named for its process id. A later mpirun that gets
        # the same id refuses to start, so each job has a folder of its own for them.
        self._mpirun_files = tempfile.TemporaryDirectory(prefix="job-", ignore_cleanup_errors=True)
        environment["PRTE_MCA_prte_tmpdir_base"] = self._mpirun_files.name
        self.process = subprocess.Popen(
            list(map(str, command)),
            cwd=cwd,
            env=os.environ | ENVIRONMENT | {key: str(value) for key, value in environment.items()},
            stdin=subprocess.DEVNULL,
            stdout=self._out,
            stderr=self._err,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.kill_all()
        self._out.close()
        self._err.close()
        self._mpirun_files.cleanup()

    def kill_all(self):
        family = psutil.Process(self.process.pid).children(recursive=True)
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(3)  # mpirun then removes its shared memory
        self.process.kill()
        self.process.wait()

    def ranks(self):
        """Return the process of each rank that was started on this machine."""
        found = {}
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                environment = process.environ()
                rank = environment.get("OMPI_COMM_WORLD_RANK", environment.get("PMI_RANK"))
                if rank is not None:
                    found.setdefault(int(rank), process)
        return found

    def so_far(self):
        out, err = (os.pread(file.fileno(), 1 << 24, 0) for file in (self._out, self._err))
        return Ended(
            self.process.returncode, out.decode(errors="replace"), err.decode(errors="replace")
        )

    def wait_until(self, condition, seconds=DEADLINE):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            is_over = self.process.poll() is not None or time.monotonic() > deadline
            assert not is_over or condition(), f"the event never came:\n{self.so_far()}"
            time.sleep(0.001)
        return result

    def end(self, seconds=DEADLINE):
        try:
            self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise AssertionError(
                f"no end after {seconds} s:\n" + "".join(self.so_far()[1:])
            ) from None
        return self.so_far()


def python_on(ranks, *words):
    """Return the command for Python on some ranks, or for 0, on its own."""
    return [*([MPIRUN, "--bind-to", "none", "-n", ranks] if ranks else []), sys.executable, *words]


def on_small_disk(command, folder, size, copy):
    """Return a command that runs with a disk of its own at `folder`, and leaves a `copy` of it.

    Return None where that is not allowed.
    """
    alone = ["unshare", "--mount", *["--map-root-user"] * (os.geteuid() != 0)]
    mount = f"mount -t tmpfs -o size={size} none {folder}"
    if not shutil.which("unshare") or subprocess.run([*alone, *mount.split()]).returncode:
        return None
    script = f'{mount} && "$@"; status=$?; cp -a {folder} {copy}; exit $status'
    return [*alone, "sh", "-c", script, "sh", *command]


def run_python(ranks, *words, seconds=DEADLINE, **options):
    with Job(python_on(ranks, *words), **options) as job:
        return job.end(seconds)


def run_cli(ranks, *words, **options):
    return run_python(ranks, "-m", "hpctrain", *words, **options)


def with_mpi(library):
    """Return the words that run a command on "openmpi4" or "intel", installing it if need be."""
    folder = os.environ.get("HPCTRAIN_TEST_MPIS", Path(sys.prefix, "mpis"))
    return ["env", f"PYTHON={sys.executable}", ROOT / "tools/with_mpi", folder, library]


def write_programs(monkeypatch, folder, **scripts):
    """Put shell scripts on the PATH, as stand-ins for the programs of their names."""
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


def site(program, mark):
    """Return `name.py:line` of the line that ends with the comment `# mark`."""
    lines = Path(program).read_text().splitlines()
    (number,) = (index for index, line in enumerate(lines, 1) if line.endswith(f"# {mark}"))
    return f"{Path(program).name}:{number}"


def read_json(path):
    return json.loads(Path(path).read_text())


def records(folder):
    """Return the whole lines of metrics.jsonl, without their times."""
    with contextlib.suppress(FileNotFoundError):
        lines = Path(folder, "metrics.jsonl").read_text().split("\n")[:-1]
        return [
            {key: value for key, value in json.loads(line).items() if key != "time"}
            for line in lines
        ]
    return []


def losses(folder):
    return [
        line["metrics"]["train_loss"] for line in records(folder) if "train_loss" in line["metrics"]
    ]


def step_reached(folder):
    """Return the step of the last line of metrics.jsonl."""
    with contextlib.suppress(OSError), Path(folder, "metrics.jsonl").open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 400))
        return int([0, *re.findall(rb'"step": (\d+),', file.read())][-1])
    return 0


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in Path(folder, "checkpoints").glob("step-*"))


def assert_same_state(first, second):
    """Compare nested state bit for bit."""
    assert type(first) is type(second)
    if isinstance(first, dict):
        assert list(first) == list(second)
        first, second = list(first.values()), list(second.values())
    if isinstance(first, list | tuple):
        for entry, other in zip(first, second, strict=True):
            assert_same_state(entry, other)
    elif hasattr(first, "shape"):
        assert (first.dtype, first.shape) == (second.dtype, second.shape)
        assert (first == second).all()
    else:
        assert first == second


@contextlib.contextmanager
def first_ranks(comm, count):
    """Yield a communicator of the first `count` ranks, and None on the others, which sleep."""
    from mpi4py import MPI

    part = comm.Split(0 if comm.rank < count else MPI.UNDEFINED)
    yield part or None
    if part:
        part.Free()
    request = comm.Ibarrier()
    while not request.Test():
        time.sleep(0.002)


def assert_counted_to_the_end(folder):
    """Check the run of programs/counting.py."""
    totals = [(line["step"], line["metrics"]["total"]) for line in records(folder)]
    assert totals == [(step, step * (step - 1) / 2) for step in range(1, 41)]
    assert read_json(folder / "result.json")["status"] == "finished"


def train_with(comm, folder, *words):
    """Do what `hpctrain train WORDS --out FOLDER` does on `comm`. Return the workload."""
    from hpctrain.cli.train import parse_train
    from hpctrain.workloads.loop import train_on

    workload = parse_train(list(map(str, words))).make_workload()
    train_on(workload, folder, comm)
    return workload


def call(*words):
    """Run a command in this process."""
    from hpctrain.cli.main import main

    main(list(map(str, words)))


def write_table(comm, path, **columns):
    """Have rank 0 write a CSV file, with an empty cell for NaN."""
    if comm is None or comm.rank == 0:
        rows = [columns, *zip(*columns.values(), strict=True)]
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(",".join(map(str, row)).replace("nan", "") + "\n" for row in rows))
    comm is None or comm.barrier()
    return path


def copy_at_first_checkpoint(comm, run, *names):
    """Copy a finished run to folders beside it, as if it had stopped after its first checkpoint."""
    for copy in map(run.with_name, names) if comm.rank == 0 else ():
        shutil.copytree(run, copy)
        (copy / "result.json").unlink()
        for checkpoint in sorted(copy.glob("checkpoints/step-*"))[1:]:
            shutil.rmtree(checkpoint)
    comm.barrier()
