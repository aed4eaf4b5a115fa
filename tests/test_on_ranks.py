"""Runs the tests that are marked `mpi` on 1 to 4 real ranks."""

import re

import pytest
from support import ROOT, run_python

ABOUT_THE_RANK_COUNT = "rank_count or uneven or agaricus or any_sequence or new_owners"


@pytest.mark.parametrize(
    ("ranks", "chosen"),
    [
        (1, ABOUT_THE_RANK_COUNT),
        (3, ""),
        (4, ABOUT_THE_RANK_COUNT),
        pytest.param(2, "", marks=pytest.mark.long),
        pytest.param(1, "", marks=pytest.mark.soak),
        pytest.param(4, "", marks=pytest.mark.soak),
    ],
    ids=lambda value: "all" if value == "" else "some" if isinstance(value, str) else None,
)
def test_the_mpi_tests_pass(ranks, chosen):
    flags = ["--with-mpi", "-m", "mpi", "-k", chosen, "-q", "-p", "no:cacheprovider", "--tb=short"]
    ended = run_python(ranks, "-m", "pytest", *flags, cwd=ROOT, seconds=480, HPCTRAIN_TIMEOUT=120)
    ended.succeeded()
    assert len(re.findall(r"\d+ passed", ended.out)) == ranks
