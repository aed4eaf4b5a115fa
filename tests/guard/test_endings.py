"""Whole jobs that fail or stall. Each must end with one message."""

import re
import time

import pytest
from support import PROGRAMS, Job, python_on, read_json, run_python, site

PROGRAM = PROGRAMS / "failing.py"
IMPATIENT = {"HPCTRAIN_WARN_AFTER": 1, "HPCTRAIN_TIMEOUT": 2.5}


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


def fail(folder, how, who, ranks=3, **environment):
    """The job has the default timeout of 600 s, unless `environment` changes it."""
    return run_python(ranks, PROGRAM, how, who, folder, seconds=60, **environment)


@pytest.mark.parametrize("how", ["raises", long("exits"), "exits with 5", "mismatches"])
def test_a_failing_rank_ends_the_job_at_once(tmp_path, how):
    ended = fail(tmp_path, how, 1)
    message = ended.only_message(3)
    assert re.search(rf"rank 1 \(\S+\) .*{site(PROGRAM, how)}\n", message)
    assert re.search(
        rf"ranks 0,2 .*allreduce\(float64\[3\]\) .*{site(PROGRAM, 'waits')}\n", message
    )
    assert ended.err.count("ValueError: the first cause") == (how == "raises")
    failure = read_json(tmp_path / "failure.json")
    assert failure["message"].strip() == message.strip()
    assert [row["ranks"] for row in failure["ranks"]] == [[0, 2], [1]]
    assert read_json(tmp_path / "result.json")["status"] == "failed"
    assert (tmp_path / "log.txt").read_text().count(message.strip()) == 1


@pytest.mark.parametrize(
    ("how", "who", "others"),
    [
        ("raises", "all", ""),
        long("raises", 2, "sleep"),
        ("raises before", 1, ""),
        soak("raises before", "all", ""),
    ],
)
def test_a_traceback_is_printed_once_whatever_the_others_do(tmp_path, how, who, others):
    ended = fail(tmp_path, how, who, OTHERS=others)
    assert "ValueError: the first cause" in ended.only_message(3)
    assert ended.err.count("Traceback") == 1


EARLY_FAILURE = """
import os
import {}, {}
if os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("PMI_RANK")) == "1":
    raise ValueError("the first cause")
with hpctrain.Guard(): pass
"""


@pytest.mark.parametrize("imports", [("mpi4py.MPI", "hpctrain"), long(("hpctrain", "mpi4py.MPI"))])
def test_a_rank_that_raises_before_its_guard_ends_the_job_whichever_is_imported_first(imports):
    ended = run_python(2, "-c", EARLY_FAILURE.format(*imports), seconds=60)
    assert re.match(r"(?s)rank 1 .*ValueError: the first cause", ended.only_message(3))
    assert ended.err.count("Traceback") == 1


def test_opening_a_guard_installs_the_excepthook():
    script = (
        "import sys, hpctrain\n"
        "guard_class, before = hpctrain.Guard, sys.excepthook\n"
        "assert before is sys.__excepthook__\n"
        "with guard_class(): assert sys.excepthook is not before\n"
        "raise hpctrain.InputError('the cause')"
    )
    ended = run_python(0, "-c", script)
    assert ended.only_message(2) == "the cause\n" and "Traceback" not in ended.err


@pytest.mark.long
def test_an_exit_ends_the_job_while_the_others_sleep(tmp_path):
    assert "sys.exit(5)" in fail(tmp_path, "exits with 5", 0, OTHERS="sleep").only_message(3)


def test_exit_0_on_all_ranks_is_success(tmp_path):
    assert fail(tmp_path, "exits", "all").succeeded().messages == []
    assert read_json(tmp_path / "result.json")["status"] == "finished"


def test_an_exit_on_all_ranks_keeps_its_status(tmp_path):
    ended = fail(tmp_path, "exits with 5", "all")
    assert (ended.status, ended.messages) == (5, [])


def test_a_lone_process_keeps_pythons_own_traceback(tmp_path):
    ended = fail(tmp_path, "raises", 0, ranks=0)
    assert (ended.status, ended.messages, ended.err.count("Traceback")) == (1, [], 1)
    assert "the first cause" in read_json(tmp_path / "failure.json")["message"]


@pytest.mark.parametrize(
    ("how", "who"),
    [
        ("sleeps while a thread reports", 1),
        soak("sleeps", 0),
        soak("spins", 1),
        soak("calls C", 2),
        long("calls MPI", 0),
    ],
)
def test_a_stuck_rank_is_named_with_its_stack_and_catching_does_not_help(tmp_path, how, who):
    ended = fail(tmp_path, how, who, CATCH=1, **IMPATIENT)
    ended.only_message(3)
    warning, last = ended.messages
    for message in (warning, last):
        assert f"waiting for rank {who} (" in message and f"# {how}" in message
        assert site(PROGRAM, how) in message and site(PROGRAM, "waits") in message
    assert warning.startswith("warning")
    log = (tmp_path / "log.txt").read_text()
    assert [log.count(message.strip()) for message in ended.messages] == [1, 1]
    assert read_json(tmp_path / "failure.json")["kind"] == "stall"


@pytest.mark.parametrize("how", ["is stopped", soak("holds the GIL")])
@pytest.mark.long
def test_a_rank_that_cannot_answer_is_named(tmp_path, how):
    ended = fail(tmp_path, how, 0, **IMPATIENT)
    assert re.search(r"rank 0 \(\S+\) +not answering", ended.only_message(3))
    assert ended.messages[0].startswith("warning: stalled")
    if how == "holds the GIL":
        assert f"line {site(PROGRAM, how).split(':')[1]} in misbehave" in ended.err


@pytest.mark.long
@pytest.mark.parametrize("ranks", [soak(0), 3])
def test_a_job_whose_ranks_are_all_stuck_outside_the_guard_ends(tmp_path, ranks):
    message = fail(tmp_path, "sleeps", "all", ranks, **IMPATIENT).only_message(3)
    assert "no rank has made progress" in message and site(PROGRAM, "sleeps") in message


@pytest.mark.long
def test_a_job_whose_ranks_all_hold_the_gil_ends(tmp_path):
    ended = fail(tmp_path, "holds the GIL", "all", 2, **IMPATIENT)
    assert "has made no progress" in ended.only_message(3)
    assert "in misbehave" in ended.err


@pytest.mark.long
def test_a_rank_that_never_opens_the_guard_is_named(tmp_path):
    ended = fail(tmp_path, "never opens", 0, **IMPATIENT)
    assert re.search(r"rank 0 +has not opened the guard", ended.only_message(3))
    assert "waiting for rank 0" in ended.messages[0]
    assert read_json(tmp_path / "failure.json")["kind"] == "stall"


@pytest.mark.long
def test_a_stall_is_found_where_mpi_allows_no_second_thread(tmp_path):
    ended = fail(tmp_path, "sleeps", 1, THREAD_LEVEL="funneled", **IMPATIENT)
    assert "waiting for rank 1 (" in ended.only_message(3)
    assert "# sleeps" in ended.err


@pytest.mark.long
def test_a_slow_rank_has_its_own_limit_and_waiting_for_it_burns_no_core(tmp_path):
    ended = fail(tmp_path, "is slow", 0, **IMPATIENT).succeeded()
    assert ended.messages == [] and "most recent call first" not in ended.err
    waits = [tuple(map(float, pair)) for pair in re.findall(r"waited (\S+) ([\d.e-]+)", ended.out)]
    assert len(waits) == 3 and all(wall > 4 and cpu < wall / 4 for wall, cpu in waits)


@pytest.mark.long
def test_a_save_may_outlast_the_timeout_but_a_rank_that_is_stopped_in_one_may_not(tmp_path):
    assert fail(tmp_path / "a", "saves slowly", 1, **IMPATIENT).succeeded().messages == []
    message = fail(tmp_path / "b", "is stopped in a save", 1, **IMPATIENT).only_message(3)
    assert re.search(r"rank 1 \(\S+\) +not answering", message)


@pytest.mark.long
def test_a_save_that_makes_no_progress_ends_the_job(tmp_path):
    message = fail(tmp_path, "blocks in a save", 1, 2, **IMPATIENT).only_message(3)
    assert "waiting for rank 1 (" in message and "saver.py" in message
    assert re.search(r"rank 1 \(\S+\) +outside the guard +\S*failing.py:\d+", message)


@pytest.mark.long
def test_a_job_that_is_suspended_for_longer_than_all_its_limits_continues(tmp_path):
    command = python_on(2, PROGRAM, "waits for a file", 1, tmp_path)
    with Job(command, HPCTRAIN_WARN_AFTER=3, HPCTRAIN_TIMEOUT=3) as job:
        job.wait_until((tmp_path / "ready").exists)
        ranks = job.ranks().values()
        for process in ranks:
            process.suspend()
        time.sleep(10)  # The kill timers are set to the timeout and 6 s more.
        for process in ranks:
            process.resume()
        time.sleep(0.5)  # Rank 0 still waits, so its watchdog gets to look at the clock.
        (tmp_path / "go").touch()
        ended = job.end().succeeded()
    assert ended.messages == [] and "most recent call first" not in ended.err


AFTER_THE_GUARD = """
import atexit, ctypes, os, sys, time
import hpctrain
from mpi4py import MPI

def export():
    if how == "holds the GIL":
        ctypes.PyDLL(None).system(b"until [ -e go ]; do sleep 0.1; done")  # holds the GIL
    while not os.path.exists("go"): time.sleep(0.01)  # sleeps
    print("exported")

how, is_late = sys.argv[1], MPI.COMM_WORLD.rank == 1
if is_late and how == "at exit":
    atexit.register(export)
with hpctrain.Guard(warn_after=1, timeout=2.5) as guard:
    guard.step()
if is_late and how != "at exit":
    export()
if how == "finalizes":
    MPI.Finalize()
"""


@pytest.mark.long
@pytest.mark.parametrize(
    "how", ["sleeps", soak("at exit"), soak("finalizes"), soak("holds the GIL")]
)
def test_a_rank_that_stalls_after_the_last_guard_is_named_and_not_ended(tmp_path, how):
    (program := tmp_path / "late.py").write_text(AFTER_THE_GUARD)
    with Job(python_on(3, program, how), cwd=tmp_path) as job:
        job.wait_until(lambda: "to exit" in job.so_far().err)
        (tmp_path / "go").touch()
        ended = job.end().succeeded()
    (warning,) = [message for message in ended.messages if "to exit" in message]
    assert re.match(r"warning: the job has waited \d+ s for rank 1\b", warning)
    assert re.search(r"ranks 0,2 \(\S+\) +waiting to exit", warning) and "exported" in ended.out
    if how == "holds the GIL":
        assert f"line {site(program, how).split(':')[1]} in export" in ended.err
    else:
        assert f"still running    {site(program, 'sleeps')}" in warning


@pytest.mark.soak
def test_a_slow_rank_is_held_to_that_limit(tmp_path):
    message = fail(tmp_path, "is too slow", 1).only_message(3)
    assert re.search(r"rank 1 \(\S+\) ran past the limit of slow\('downloading'\)", message)


@pytest.mark.long
def test_ranks_that_have_left_wait_for_one_that_is_still_reporting(tmp_path):
    assert fail(tmp_path, "is busy reporting", 1, **IMPATIENT).succeeded().messages == []


@pytest.mark.long
def test_an_exit_that_never_ends_is_cut_short_and_keeps_its_status():
    script = (
        "import atexit, time, hpctrain, hpctrain.cluster.ending as ending, mpi4py.MPI\n"
        "ending._PATIENCE_SECONDS = 3\n"
        "atexit.register(time.sleep, 1000)\n"
        "with hpctrain.Guard(): raise hpctrain.InputError('the cause')"
    )
    assert "the cause" in run_python(2, "-c", script).only_message(2)


@pytest.mark.long
def test_5000_openings_leak_nothing():
    """It needs a new process. Linux slowly turns earlier tests' arrays into larger, huge pages."""
    run_python(2, PROGRAMS / "many_guards.py").succeeded()
