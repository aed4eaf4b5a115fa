"""The rules for imports and private names that docs/architecture.md gives."""

import ast
import functools
import graphlib

import pytest
from graphs import write_graph
from support import ROOT, call, run_python

PACKAGE = ROOT / "hpctrain"
# A package may import only those in earlier rows.
ORDER = [
    {"errors", "lazy", "version"},
    {"settings", "text"},
    {"cluster"},
    {"storage"},
    {"guard"},
    {"numerics"},
    {"exchange"},
    {"checkpoint"},
    {"tables"},
    {"runs"},
    {"training"},
    {"embeddings"},
    {"workloads"},
    {"graph", "trees", "sparse"},
    {"reporting"},
    {"jobs"},
    {"compat"},
    {"cli"},
]
LEVELS = {name: level for level, names in enumerate(ORDER) for name in names}
# These are the private attributes of Python, numba, torch and LightGBM that hpctrain has to use.
FOREIGN_ATTRIBUTES = {
    "_active_ddp_module",
    "_asdict",
    "_C",
    "_cache",
    "_current_autograd_node",
    "_current_exceptions",
    "_current_frames",
    "_device",
    "_execution_engine",
    "_exit",
    "_getframe",
    "_LIB",
    "_load_overload",
    "_metadata",
    "_opt_called",
    "_replace",
}
# These work inside the loops of Lightning and transformers, whose versions setup.cfg limits.
TRAINERS = tuple(
    f"hpctrain.compat.{name}" for name in ("lightning", "transformers", "trainer_runs")
)


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


@functools.cache
def modules():
    return {module_name(path): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def package_of(name):
    return [*name.split("."), ""][1]


def imported_names(tree):
    """Yield all that a module imports from hpctrain, also inside functions and for types only."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports must be absolute"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        yield from (name for name in names if name.startswith("hpctrain."))


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_attributes(tree):
    """Return the private attributes that a module defines, and those it uses on other objects."""
    defined, used = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            is_own = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
            (defined if is_own and isinstance(node.ctx, ast.Store) else used).add(node.attr)
    return defined, used


def test_imports_point_one_way_and_the_workloads_do_not_import_each_other():
    pairs = {
        (module, package_of(name))
        for module, tree in modules().items()
        if package_of(module) not in ("", "__main__")
        for name in imported_names(tree)
        if package_of(name) != package_of(module)
    }
    assert len(pairs) > 300
    assert [pair for pair in pairs if LEVELS[pair[1]] >= LEVELS[package_of(pair[0])]] == []


def test_no_modules_import_each_other_in_a_circle():
    def home(name):
        return name if name in modules() else name.rpartition(".")[0]

    needs = {module: set(map(home, imported_names(tree))) for module, tree in modules().items()}
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(modules())


def test_no_package_uses_the_private_names_of_another():
    defined, used = {}, {}
    for module, tree in modules().items():
        assert [name for name in imported_names(tree) if is_private(name.split(".")[-1])] == []
        for found, names in zip((defined, used), private_attributes(tree), strict=True):
            if found is defined or not module.startswith(TRAINERS):
                found.setdefault(package_of(module), set()).update(names)
    assert {name for package in used for name in used[package] - defined[package]} == (
        FOREIGN_ATTRIBUTES
    )


def test_a_folder_has_at_most_15_modules():
    folders = {path.parent for path in PACKAGE.rglob("*.py")}
    assert [folder for folder in folders if len(list(folder.glob("[!_]*.py"))) > 15] == []


def test_trees_and_the_lower_layers_work_without_torch():
    modules = "checkpoint.restore runs.run workloads.loop trees.api trees.workload jobs.sweep"
    script = "import sys; sys.modules['torch'] = None\n"
    script += "".join(f"import hpctrain.{name}\n" for name in modules.split())
    run_python(0, "-c", script).succeeded()


def test_importing_changes_nothing_in_the_process_and_reporting_needs_neither_mpi_nor_torch():
    script = """
import signal, sys, threading
def state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return sys.excepthook, threading.excepthook, handlers, threading.active_count()
before = state()
import hpctrain, hpctrain.reporting.inspection, hpctrain.reporting.plotting
assert state() == before
assert not {"torch", "mpi4py.MPI"} & set(sys.modules)
"""
    run_python(0, "-c", script).succeeded()


@pytest.mark.long
def test_training_on_a_store_loads_no_readers_and_leaves_numbas_blas_usable(tmp_path):
    call("partition", write_graph(tmp_path / "graph.npz"), "--out", tmp_path / "store")
    script = """
import sys, numba, numpy
from hpctrain.cli.main import main
main("train graph store --max-steps 1 --out run".split())
assert not {"pyarrow", "scipy.linalg"} & set(sys.modules)
assert numba.njit(lambda x: x @ x)(numpy.ones(3)) == 3
"""
    run_python(0, "-c", script, cwd=tmp_path).succeeded()
