"""Whole jobs that fail or stall: each must end, with one message."""

import re

import pytest
from support import PROGRAMS, read_json, run_python, site

PROGRAM = PROGRAMS / "failing.py"
IMPATIENT = {"HPCTRAIN_WARN_AFTER": 1, "HPCTRAIN_TIMEOUT": 2.5}


def fail(folder, how, who, ranks=3, **environment):
    """The job has the default timeout of 600 s, unless `environment` changes it."""
    return run_python(ranks, PROGRAM, how, who, folder, seconds=60, **environment)


@pytest.mark.parametrize("how", ["raises", "exits", "exits with 5", "mismatches"])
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


@pytest.mark.parametrize(
    ("how", "who", "others"),
    [
        ("raises", "all", ""),
        ("raises", 2, "sleep"),
        ("raises before", 1, ""),
        ("raises before", "all", ""),
    ],
)
def test_a_traceback_is_printed_once_whatever_the_others_do(tmp_path, how, who, others):
    ended = fail(tmp_path, how, who, OTHERS=others)
    assert "ValueError: the first cause" in ended.only_message(3)
    assert ended.err.count("Traceback") == 1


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
    ("how", "who"), [("sleeps", 0), ("spins", 1), ("calls C", 2), ("calls MPI", 0)]
)
def test_a_stuck_rank_is_named_with_its_stack_and_catching_does_not_help(tmp_path, how, who):
    ended = fail(tmp_path, how, who, CATCH=1, **IMPATIENT)
    ended.only_message(3)
    warning, last = ended.messages
    for message in (warning, last):
        assert f"waiting for rank {who} (" in message and f"# {how}" in message
        assert site(PROGRAM, how) in message and site(PROGRAM, "waits") in message
    assert warning.startswith("warning")
    assert read_json(tmp_path / "failure.json")["kind"] == "stall"


@pytest.mark.parametrize("how", ["is stopped", "holds the GIL"])
def test_a_rank_that_cannot_answer_is_named(tmp_path, how):
    ended = fail(tmp_path, how, 0, **IMPATIENT)
    assert re.search(r"rank 0 \(\S+\) +not answering", ended.only_message(3))
    assert ended.messages[0].startswith("warning: stalled")
    if how == "holds the GIL":
        assert f"line {site(PROGRAM, how).split(':')[1]} in misbehave" in ended.err


@pytest.mark.parametrize("ranks", [0, 3])
def test_a_job_whose_ranks_are_all_stuck_outside_the_guard_ends(tmp_path, ranks):
    message = fail(tmp_path, "sleeps", "all", ranks, **IMPATIENT).only_message(3)
    assert "no rank has made progress" in message and site(PROGRAM, "sleeps") in message


@pytest.mark.long
def test_a_job_whose_ranks_all_hold_the_gil_ends(tmp_path):
    ended = fail(tmp_path, "holds the GIL", "all", 2, **IMPATIENT)
    assert "has made no progress" in ended.only_message(3)
    assert "in misbehave" in ended.err


def test_a_rank_that_never_opens_the_guard_is_named(tmp_path):
    ended = fail(tmp_path, "never opens", 0, **IMPATIENT)
    assert re.search(r"rank 0 +has not opened the guard", ended.only_message(3))
    assert "waiting for rank 0" in ended.messages[0]
    assert read_json(tmp_path / "failure.json")["kind"] == "stall"


def test_a_stall_is_found_where_mpi_allows_no_second_thread(tmp_path):
    ended = fail(tmp_path, "sleeps", 1, THREAD_LEVEL="funneled", **IMPATIENT)
    assert "waiting for rank 1 (" in ended.only_message(3)
    assert "# sleeps" in ended.err


def test_a_slow_rank_has_its_own_limit_and_waiting_for_it_burns_no_core(tmp_path):
    ended = fail(tmp_path, "is slow", 0, **IMPATIENT).succeeded()
    assert ended.messages == [] and "Timeout" not in ended.err
    waits = [tuple(map(float, pair)) for pair in re.findall(r"waited (\S+) ([\d.e-]+)", ended.out)]
    assert len(waits) == 3 and all(wall > 4 and cpu < wall / 4 for wall, cpu in waits)


@pytest.mark.long
def test_a_save_may_outlast_the_timeout_but_a_rank_that_is_stopped_in_one_may_not(tmp_path):
    assert fail(tmp_path / "a", "saves slowly", 1, **IMPATIENT).succeeded().messages == []
    message = fail(tmp_path / "b", "is stopped in a save", 1, **IMPATIENT).only_message(3)
    assert re.search(r"rank 1 \(\S+\) +not answering", message)


def test_a_slow_rank_is_held_to_that_limit(tmp_path):
    message = fail(tmp_path, "is too slow", 1).only_message(3)
    assert re.search(r"rank 1 \(\S+\) ran past the limit of slow\('downloading'\)", message)


def test_ranks_that_have_left_wait_for_one_that_is_still_reporting(tmp_path):
    assert fail(tmp_path, "is busy reporting", 1, **IMPATIENT).succeeded().messages == []


def test_an_exit_that_never_ends_is_cut_short_and_keeps_its_status():
    script = (
        "import atexit, time, hpctrain, hpctrain.cluster.ending as ending, mpi4py.MPI\n"
        "ending._PATIENCE_SECONDS = 3\n"
        "atexit.register(time.sleep, 1000)\n"
        "with hpctrain.Guard(): raise hpctrain.InputError('the cause')"
    )
    assert "the cause" in run_python(2, "-c", script).only_message(2)
