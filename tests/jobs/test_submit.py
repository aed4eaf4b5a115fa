import json
import os
import signal
import subprocess
import sys

import pytest
from support import IS_OPEN_MPI, call, run_cli, write_programs

from hpctrain import InputError
from hpctrain.cluster import mpi
from hpctrain.jobs.launchers import choose_plugin
from hpctrain.jobs.script import Job, quote, write_script

AWKWARD_ARGUMENTS = [
    "a b",
    "$(touch x)",
    "it's",
    "x\n#SBATCH --nodes=99",
    "back\\slash\r",
    "",
    "é;*",
]


def directives(script):
    return [line[8:] for line in script.splitlines() if line.lstrip().startswith("#SBATCH")]


def test_a_dry_run_prints_the_options_given_and_those_passed_through():
    words = "-N 2 --gpus-per-task 1 -t 1:00:00 -p gpu -A lab --qos high --exclusive --dry-run"
    ended = run_cli(0, "submit", *words.split(), "--setup", "module load mpi", "--", "doctor")
    script = ended.succeeded().out
    assert set(directives(script)) == {
        *("--nodes=2", "--ntasks-per-node=1", "--gpus-per-task=1", "--time=1:00:00"),
        *("--partition=gpu", "--account=lab", "--qos=high", "--exclusive"),
        *("--job-name=hpctrain", "--requeue", "--open-mode=append"),
    }
    srun = "srun --mpi=pmix" if IS_OPEN_MPI else "srun --mpi=pmi2"
    assert script.index("\nmodule load mpi\n") < script.index(srun)
    subprocess.run(["bash", "-n"], input=script, text=True, check=True, timeout=10)


def test_sbatchs_short_options_are_passed_on_by_their_names(capsys):
    words = "-a 0-3%2 -omy.log -H -C a&b -G 2 --gpus-per-task 1 --mpi pmix --dry-run -- doctor"
    call("submit", *words.split())
    expected = ["--array=0-3%2", "--output=my.log", "--hold", '--constraint="a&b"', "--gpus=2"]
    assert directives(capsys.readouterr().out)[-5:] == expected
    with pytest.raises(SystemExit, match="2"):
        call("submit", "-z", "1", "--dry-run", "--", "doctor")
    assert "'-z' is not an option of submit or sbatch" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("value", "warns"), [("B:USR1@60", False), ("SIGUSR2", False), ("B:TERM@60", True), ("1", True)]
)
def test_a_signal_that_does_not_requeue_is_warned_of(capsys, value, warns):
    call("submit", "--signal", value, "--mpi", "pmix", "--dry-run", "--", "doctor")
    assert ("is not requeued" in capsys.readouterr().err) == warns


@pytest.mark.parametrize("name", ["USR1", "USR2"])
def test_the_script_passes_a_warning_to_srun_and_keeps_its_status(tmp_path, monkeypatch, name):
    """The stand-in for srun signals the script once that has set its trap."""
    caught = f"$((0x$(awk '/SigCgt/ {{print $2}}' /proc/$PPID/status) & {1 << signal.SIGUSR2 - 1}))"
    srun = f"""trap 'echo preempted > "$HPCTRAIN_OUTCOME"; exit 75' USR1
        while [ {caught} = 0 ]; do sleep 0.01; done
        kill -{name} $PPID
        for _ in $(seq 3000); do sleep 0.01; done"""
    write_programs(monkeypatch, tmp_path, srun=srun, scontrol='echo "$@"')
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    script = write_script(Job([], ["true"], [], None, None, 0, 1))
    done = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (75, b"requeue 7\n", b"")
    assert list(tmp_path.glob(".hpctrain-*")) == []


def test_arguments_reach_the_program_unchanged_and_add_no_directive(tmp_path):
    show = [
        sys.executable,
        "-c",
        "import json, sys; print(json.dumps(sys.argv[1:]))",
        *AWKWARD_ARGUMENTS,
    ]
    assert len(directives(write_script(Job([], show, [], None, None, 0, 1)))) == 2
    line = " ".join(map(quote, show))
    out = subprocess.check_output(["bash", "-c", line], cwd=tmp_path, timeout=30)
    assert json.loads(out) == AWKWARD_ARGUMENTS and "\n" not in line and os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--comment=x\n#SBATCH --nodes=99", "the value of --comment has a line break"),
        ('--comment=" --nodes=99 "', "the value of --comment has .* a double quote"),
        ("-x", "'-x' is not an option that can be passed on"),
        ("--a b=c", "'--a b=c' is not an option that can be passed on"),
    ],
)
def test_an_option_that_could_become_another_is_refused(option, cause):
    with pytest.raises(InputError, match=cause):
        write_script(Job([option], ["true"], [], None, None, 0, 1))


@pytest.mark.parametrize(
    ("words", "per_node", "warns"),
    [
        ("--exclusive", ["1"], False),
        ("--gpus-per-node 4 --ntasks-per-gpu 1", [], False),
        ("--gres gpu:a100:4 --gpus-per-task 1", ["4"], False),
        ("--gpus-per-node 4 --gpus-per-task 2 --ntasks-per-node 1", ["1"], False),
        ("--gpus 8 --gpus-per-task 1", [], False),
        ("--gpus-per-node h100:4", ["1"], True),
        ("--gpus 8", [], True),
    ],
)
def test_the_ranks_on_a_node_follow_from_the_gpu_options(capsys, words, per_node, warns):
    call("submit", *words.split(), "--mpi", "pmix", "--dry-run", "--", "doctor")
    out, err = capsys.readouterr()
    options = [option.partition("=") for option in directives(out)]
    assert [value for name, _, value in options if name == "--ntasks-per-node"] == per_node
    assert ("a rank uses one GPU" in err) == warns


@pytest.mark.parametrize(("cpus", "passed"), [("", []), ("8", ["--cpus-per-task=8"])])
def test_srun_limits_a_ranks_cpus_only_if_the_job_does(tmp_path, monkeypatch, cpus, passed):
    write_programs(monkeypatch, tmp_path, srun='echo "$@"')
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", cpus)
    script = write_script(Job([], ["true"], [], None, None, 0, 1))
    out = subprocess.check_output(["bash"], input=script, cwd=tmp_path, text=True, timeout=30)
    assert out.split() == ["--kill-on-bad-exit=1", *passed, "true"]


@pytest.mark.parametrize(
    ("library", "default", "listed", "chosen"),
    [
        ("Cray MPICH 8.1", "cray_shasta", "pmi2 pmix", None),
        ("MPICH 5.0", "cray_shasta", "pmi2 pmix", None),
        ("MPICH 5.0", "none", "pmi2 pmix", "pmi2"),
        ("Open MPI 5.0", "(null)", "pmi2 pmix", "pmix"),
        ("Open MPI 5.0", "pmix_v4", "pmi2 pmix", None),
        ("Open MPI 5.0", "pmi2", "pmi2 pmix", "pmix"),
        ("Open MPI 4.1", "pmi2", "pmi2", None),
    ],
)
def test_a_sites_default_plugin_is_kept_unless_it_cannot_fit(
    tmp_path, monkeypatch, capsys, library, default, listed, chosen
):
    """Slurm's commands and the library's name are stand-ins."""
    srun, scontrol = f"echo none cray_shasta {listed} >&2", f"echo 'MpiDefault   = {default}'"
    write_programs(monkeypatch, tmp_path, srun=srun, scontrol=scontrol)
    monkeypatch.setattr(mpi, "library_without_starting", lambda: library)
    monkeypatch.setattr(mpi, "is_mpich_with_pmix", lambda: False)
    assert choose_plugin() == chosen
    is_doubtful = default == "cray_shasta" and "Cray" not in library
    assert ("pass --mpi pmi2" in capsys.readouterr().err) == is_doubtful


def test_several_gpus_for_a_rank_of_a_workload_get_a_warning(capsys):
    call(*"submit --gpus-per-task 4 --mpi pmix --dry-run -- train graph".split())
    assert "a rank uses one GPU" in capsys.readouterr().err
