"""The table of built-in workloads. A workload's code is imported only when it is used."""

from __future__ import annotations

import os
import pkgutil
import sys
from typing import Any, NamedTuple, NoReturn

from hpctrain.errors import InputError
from hpctrain.graph.settings import GraphPredictSettings, GraphTrainSettings
from hpctrain.lazy import collector_paused
from hpctrain.sparse.settings import SparsePredictSettings, SparseSettings
from hpctrain.trees.settings import TreePredictSettings, TreeSettings
from hpctrain.workloads.settings import PredictSettings


class BuiltIn(NamedTuple):
    """What `train` and `predict` need to know about a built-in workload."""

    description: str
    settings: type
    workload: str  # This is the MODULE:CLASS that `hpctrain train` would also accept.
    predict_settings: type = PredictSettings
    # This is a MODULE:FUNCTION that takes a guard, the run's config and the predict settings.
    predict: str = "hpctrain.jobs.built_in:refuse_to_predict"
    extra: str | None = None  # This is the pip extra that installs its libraries.
    has_own_threads: bool = False  # It is true if kernels run on threads beside those of OpenMP.

    def load(self, name: str) -> Any:
        """Import and return the object that `name`, which is `workload` or `predict`, refers to."""
        if self.has_own_threads and "torch" not in sys.modules:
            # After each of torch's operations, its idle threads would spin on the kernels' cores.
            os.environ.setdefault("OMP_WAIT_POLICY", "passive")
        try:
            with collector_paused(name.partition(":")[0] not in sys.modules):
                return pkgutil.resolve_name(name)
        except ModuleNotFoundError as error:
            if self.extra is None:
                raise
            raise InputError(
                f"{error.name} is not installed.\n"
                f"Install it with: pip install 'hpctrain[{self.extra}]'"
            ) from error


def refuse_to_predict(guard: Any, config: dict[str, Any], settings: PredictSettings) -> NoReturn:
    """Stand in for the `predict` function of a workload that has none."""
    raise InputError(
        f"the {config['workload']} workload does not write predictions.\n"
        f"Load the model of {settings.run} with hpctrain.load_checkpoint."
    )


BUILT_IN = {
    "graph": BuiltIn(
        "a graph neural network, on a store or on a graph's files",
        GraphTrainSettings,
        "hpctrain.graph.workload:GraphWorkload",
        GraphPredictSettings,
        "hpctrain.graph.predict:predict",
        has_own_threads=True,
    ),
    "trees": BuiltIn(
        "boosted trees, with XGBoost or LightGBM",
        TreeSettings,
        "hpctrain.trees.workload:TreeWorkload",
        TreePredictSettings,
        "hpctrain.trees.predict:predict",
        extra="trees",
    ),
    "sparse": BuiltIn(
        "click-through and text models with sharded embeddings",
        SparseSettings,
        "hpctrain.sparse.workload:SparseWorkload",
        SparsePredictSettings,
        "hpctrain.sparse.predict:predict",
    ),
}
