import numpy as np
import pytest
import torch
from graphs import on_hosts, random_graph

from hpctrain import Guard, InputError
from hpctrain.graph import Graph, write_store

pytestmark = pytest.mark.mpi

SHAPES = {
    "duplicates, self-loops, a hub and isolated ends": (300, random_graph()["edge_index"], 5),
    "no edges": (40, np.zeros((2, 0), int), 2),
    "fewer nodes than parts": (3, np.array([[0, 1, 2], [1, 2, 2]]), 8),
}


@pytest.mark.parametrize(
    "options", [{}, {"features_on_disk": True, "half_features": True}], ids=str
)
@pytest.mark.parametrize("shape", SHAPES)
def test_with_row_i_set_to_i_every_fetched_row_is_its_id(comm, shared, shape, options):
    count, edges, parts = SHAPES[shape]
    nodes = np.arange(count)
    graph = {"edge_index": edges, "x": np.stack([nodes, -nodes], axis=1), "y": nodes % 3}
    seeds = []
    with on_hosts(comm), Guard(comm) as guard:
        store = write_store(guard, graph, shared / "store", num_parts=parts)
        batches = Graph(guard, store, **options).loader("all", [-1, -1], 23)
        for batch in filter(None, guard.steps(batches)):
            ids = batch.x[:, 0].long()
            assert batch.x[:, 1].equal(-batch.x[:, 0]) and len(set(ids.tolist())) == len(ids)
            for hop in batch.hops:
                assert hop.size[0] == len(ids)
                found, ids = ids[hop.edge_index].T.tolist(), ids[: hop.size[1]]
                assert sorted(found) == sorted(edges.T[np.isin(edges[1], ids)].tolist())
            assert ids.equal(batch.rows) and batch.y.equal(ids % 3)
            seeds += ids.tolist()
    assert sorted(comm.allreduce(seeds)) == list(nodes)


@pytest.mark.every_rank_count
def test_the_sampled_edges_depend_on_the_epoch_and_not_on_the_rank_count(comm, shared):
    graph = random_graph() | {"x": np.arange(300)[:, None]}

    def sampled(comm, name):
        with Guard(comm) as guard:
            store = write_store(guard, graph, shared / name)
            batches = Graph(guard, store, dtype=torch.float64).loader("train", [3], 1000)
            epochs = [next(iter(batches)) for _ in range(2)]
        pairs = [batch.x[batch.hops[0].edge_index, 0].T.tolist() for batch in epochs]
        return [sorted(comm.allreduce(edges)) for edges in pairs]

    first, second = sampled(comm, "together")
    assert [first, second] == sampled(comm.Split(comm.rank), str(comm.rank)) and first != second


def test_a_feature_too_large_for_float16_is_refused(comm, shared):
    graph = random_graph() | {"x": np.full((300, 1), 1e5)}
    with pytest.raises(InputError, match="float16 cannot hold"), Guard(comm) as guard:
        Graph(guard, write_store(guard, graph, shared / "store"), half_features=True)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-9, 0), (1, 5000)])
def test_features_that_float16_would_blur_get_a_warning(comm, shared, capfd, scale, shift):
    graph = random_graph()
    graph["x"][:, 2] = graph["x"][:, 2] * scale + shift
    with Guard(comm) as guard:
        Graph(guard, write_store(guard, graph, shared / "store"), half_features=True)
    is_warned = "much of 1 feature, such as feature 2" in comm.bcast(capfd.readouterr().err)
    assert is_warned == ((scale, shift) != (1, 0))
