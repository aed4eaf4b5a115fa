"""`hpctrain run`, on an mpi4py script that knows nothing of hpctrain."""

import pytest
from support import run_cli

SCRIPT = """\
import sys
from mpi4py import MPI
from beside import WORD

comm = MPI.COMM_WORLD
if comm.rank == 1:
    exec(sys.argv[1])
print(f"{WORD} {comm.allreduce(1)} {sys.argv[2:]} {__name__}")
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "beside.py").write_text("WORD = 'sum'")
    (tmp_path / "mine.py").write_text(SCRIPT)
    return tmp_path / "mine.py"


def test_a_script_runs_as_it_would_under_python(script):
    ended = run_cli(2, "run", script, "pass", "--help", "-n", "two words").succeeded()
    assert ended.out.count("sum 2 ['--help', '-n', 'two words'] __main__") == 2


def test_an_exception_ends_the_ranks_that_wait_in_raw_mpi(script):
    ended = run_cli(3, "run", script, "1 / 0")
    message = ended.only_message(3)
    assert message.startswith("rank 1 (") and 'mine.py", line 7' in message
    assert ended.err.count("ZeroDivisionError") == 1 and "runpy" not in message


def test_a_failing_exit_on_one_rank_keeps_its_status(script):
    assert "rank 1 called sys.exit(7)" in run_cli(2, "run", script, "sys.exit(7)").only_message(7)
