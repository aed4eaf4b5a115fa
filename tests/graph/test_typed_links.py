"""Links of typed graphs, given and timed splits, and OGB's negatives, against plain searches."""

import itertools

import numpy as np
import pandas as pd
import pytest
from graphs import on_hosts
from support import call, read_json, train_with, write_table
from typed_graphs import RELATIONS, SIZES, WRITES, academic_graph, as_ogb, save, save_ogb_split

from hpctrain import Guard, load_checkpoint
from hpctrain.graph import Graph, Store, write_store

pytestmark = pytest.mark.mpi

SMALL = "--task link --dtype float64 --device cpu --fan-out 3 --num-hidden 4 --max-steps 2"


@pytest.fixture(autouse=True)
def in_shared_folder(shared, monkeypatch):
    monkeypatch.chdir(shared)


def train(comm, shared, words):
    with on_hosts(comm):
        train_with(comm, shared / "run", "graph", *f"{words} {SMALL}".split())
    return read_json("run/result.json")["metrics"]


def predicted(comm, words):
    with on_hosts(comm):
        call("predict", "run", *words.split(), "--out", "out.csv", "--overwrite")
    comm.barrier()
    table = pd.read_csv("out.csv")
    comm.barrier()
    return table


def scored(comm, shared, rows, *names):
    """Return the score of each row, by `predict --pairs`."""
    write_table(
        comm, shared / "pairs.csv", **dict(zip(names, zip(*rows, strict=True), strict=True))
    )
    return dict(zip(rows, predicted(comm, "--pairs pairs.csv").score, strict=True))


def rank(positive, negatives):
    return (
        1 + (sum(np.greater(negatives, positive)) + sum(np.greater_equal(negatives, positive))) / 2
    )


def test_triples_are_ranked_by_the_standard_filtered_protocol(comm, shared):
    names, relations = [f"e{n}" for n in range(12)], ["near", "over"]
    every = list(itertools.product(names, relations, names))
    triples = [every[n] for n in np.random.default_rng(0).permutation(len(every))[:110]]
    for name, rows in (("train", triples[:90]), ("valid", triples[90:98]), ("test", triples[98:])):
        write_table(
            comm, shared / f"{name}.csv", **pd.DataFrame(rows, None, ["head", "relation", "tail"])
        )
    found = train(
        comm, shared, "--triples train.csv --valid valid.csv --test test.csv --model rgcn"
    )
    backward = [(tail, f"rev_{name}", head) for head, name, tail in every]
    scores, ranks = scored(comm, shared, every + backward, "head", "relation", "tail"), []
    for head, name, tail in triples[98:]:
        tails = [scores[head, name, one] for one in names if (head, name, one) not in triples]
        heads = [
            scores[tail, f"rev_{name}", one] for one in names if (one, name, tail) not in triples
        ]
        ranks += [
            rank(scores[head, name, tail], tails),
            rank(scores[tail, f"rev_{name}", head], heads),
        ]
    assert found["test_mrr"] == pytest.approx(np.mean(1 / np.array(ranks)))
    assert found["test_hits@3"] == pytest.approx(np.mean(np.array(ranks) <= 3))
    best = predicted(comm, "--top-k 1 --target over").set_index("src").dst
    for head in names:
        new = [one for one in names if (head, "over", one) not in triples[:90]]
        assert best[head] == max(new, key=lambda one, head=head: scores[head, "over", one])


def write_shop(comm, shared):
    """Users and items have the same numbers. The purchases are in the order of their days.

    The file of sales lacks one of them, so it is not exactly their reverse.
    """
    rng = np.random.default_rng(0)
    pairs = rng.permutation(list(itertools.product(range(10), range(20))))[:100]
    pairs[:20, 1], pairs[-1] = np.arange(20), pairs[0]
    days = pd.date_range("2024-01-01", periods=100).strftime("%d.%m.%Y")
    write_table(comm, shared / "buys.csv", day=days, item=pairs[:, 1], user=pairs[:, 0])
    write_table(comm, shared / "sold.csv", item=pairs[1:-1, 1], user=pairs[1:-1, 0])
    return list(map(tuple, pairs.tolist()))


def link_batches(comm, split, fan_out, **options):
    """Return each step's edges and negatives, and the pairs that pass its messages, by user ids."""
    steps = []
    with on_hosts(comm), Guard(comm) as guard:
        graph = Graph(guard, Store("store"), task="link", num_negatives=2, **options)
        for batch in guard.steps(graph.loader(split, fan_out, 16)):
            pairs, messages = [], set()
            if batch:
                (((src, _, dst), ends),), (labels,) = (
                    batch.edge_label_index.items(),
                    batch.edge_label.values(),
                )
                ids = (
                    batch.ids[src][ends[0].numpy()].tolist(),
                    batch.ids[dst][ends[1].numpy()].tolist(),
                )
                pairs = list(zip(*ids, labels.tolist(), strict=True))
                for relation, edges in batch.hops[0].edge_index.items():
                    rows = [
                        batch.input_rows[name][own].tolist()
                        for name, own in zip(relation[::2], edges, strict=True)
                    ]
                    messages |= set(zip(*rows[:: 1 if relation[0] == src else -1], strict=True))
            steps.append((pairs, messages))
    joined = [zip(*step, strict=True) for step in zip(*comm.allgather(steps), strict=True)]
    return [(list(itertools.chain(*pairs)), set().union(*sets)) for pairs, sets in joined]


def positives(steps):
    return sorted(pair[:2] for pairs, _ in steps for pair in pairs if pair[2])


@pytest.mark.long
@pytest.mark.parametrize("split", ["by chance", "by time", "as given"])
def test_no_held_out_or_batch_edge_passes_messages_even_under_another_name(comm, shared, split):
    pairs = write_shop(comm, shared)
    for name, rows in (("valid", pairs[30:36]), ("test", pairs[50:60])):
        write_table(comm, shared / f"{name}.csv", **pd.DataFrame(rows, None, ["user", "item"]))
    flags = {"by time": "--edge-time day", "as given": "--valid valid.csv --test test.csv"}
    words = "--edges user:buys:item=buys.csv --edges item:sold_to:user=sold.csv --undirected"
    call("partition", *f"{words} {flags.get(split, '')} --target buys --out store".split())
    steps = {
        name: link_batches(comm, name, [-1], target="buys") for name in ("train", "val", "test")
    }
    training, held_out = set(positives(steps["train"])), positives(steps["val"] + steps["test"])
    assert training | set(held_out) == set(pairs) and training.isdisjoint(held_out)
    if split != "by chance":
        later = [set(pairs[span]) - set(pairs[:85]) for span in (slice(85, 90), slice(90, 100))]
        expected = later if split == "by time" else (set(pairs[30:36]), set(pairs[50:60]))
        assert [positives(steps[name]) for name in ("val", "test")] == list(map(sorted, expected))
    for name, own in steps.items():
        for found, messages in own:
            edges, negatives = (
                {pair[:2] for pair in found if pair[2] == label} for label in (1, 0)
            )
            assert messages and messages <= training - edges
            assert negatives and (name == "train" or negatives.isdisjoint(pairs))


@pytest.mark.long
def test_each_relation_is_ranked_among_its_own_type(comm, shared):
    graph = academic_graph()
    for relation in RELATIONS:
        graph[relation] = {"edge_index": np.unique(graph[relation]["edge_index"], axis=1)}
    words = "--edges author:writes:paper=writes.csv --edges paper:about:topic=about.csv"
    real, held_out = {}, []
    for relation in RELATIONS[:2]:
        edges, name = graph[relation]["edge_index"], relation[1]
        write_table(comm, shared / f"{name}.csv", src=edges[0], dst=edges[1])
        write_table(comm, shared / f"test-{name}.csv", src=edges[0, ::6], dst=edges[1, ::6])
        words += f" --test {':'.join(relation)}=test-{name}.csv"
        real[name] = set(map(tuple, edges.T.tolist()))
        held_out += [(src, name, dst) for src, dst in edges.T[::6].tolist()]
    write_table(comm, shared / "papers.csv", id=range(40))
    found = train(
        comm,
        shared,
        f"{words} --nodes paper=papers.csv --undirected --decoder mlp --watch test_mrr",
    )
    sizes = {"writes": 40, "about": 4}
    rows = sorted({(src, name, dst) for src, name, _ in held_out for dst in range(sizes[name])})
    scores = scored(comm, shared, rows, "src", "relation", "dst")
    ranks = [
        rank(
            scores[src, name, dst],
            [scores[src, name, n] for n in range(sizes[name]) if (src, n) not in real[name]],
        )
        for src, name, dst in held_out
    ]
    assert found["test_mrr"] == pytest.approx(np.mean(1 / np.array(ranks)))
    assert predicted(comm, "").type.value_counts().to_dict() == SIZES
    assert predicted(comm, "--type topic").id.tolist() == [0, 1, 2, 3]


@pytest.mark.long
@pytest.mark.parametrize("kind", ["shared", "tails", "triples", "typed"])
def test_ogbs_negatives_give_the_metrics_of_its_evaluator(comm, shared, kind):
    rng = np.random.default_rng(0)
    count, relation = (25, "writes") if kind == "typed" else (40, "1")
    heads, tails = rng.integers(0, count, 30), rng.integers(0, 40, 30)
    others = {"head_neg": rng.integers(0, count, (30, 9)), "tail_neg": rng.integers(0, 40, (30, 9))}
    others["tail_neg"][:, 0] = tails  # These tie.
    pairs = np.stack([heads.repeat(9), others["tail_neg"].ravel()], axis=1)
    split = {
        "shared": {"edge": np.stack([heads, tails], axis=1), "edge_neg": pairs},
        "tails": {
            "source_node": heads,
            "target_node": tails,
            "target_node_neg": others["tail_neg"],
        },
    }.get(
        kind,
        {"head": heads, "tail": tails, "relation": np.full(30, 7 if kind == "typed" else 1)}
        | others,
    )
    if comm.rank == 0:
        if kind == "typed":
            as_ogb(academic_graph())
        else:
            save("ogb/raw/edge.csv.gz", rng.integers(0, 40, (200, 2)))
            save("ogb/raw/num-node-list.csv.gz", [40])
        if kind == "triples":
            save("ogb/raw/edge_reltype.csv.gz", rng.integers(0, 3, 200))
        for name in ("valid.pt", "test.pt.gz"):
            save_ogb_split(f"ogb/split/time/{name}", **split)
    comm.barrier()
    found = train(comm, shared, "ogb")

    rows = predicted(comm, "")
    vectors = {
        end: (rows[rows.type == name] if kind == "typed" else rows).filter(like="embedding").values
        for end, name in (("head", "author"), ("tail", "paper"))
    }
    forward = backward = 1
    if "relation" in split:
        names = [one["name"] for one in read_json("run/store/manifest.json")["relations"]]
        weights = load_checkpoint("run", "best")["decoder"]["relations"].numpy()
        forward, backward = weights.reshape(2, len(names), -1)[:, names.index(relation)]
    tail_scores, head_scores = (
        (vectors["head"] * own) @ vectors["tail"].T for own in (forward, backward)
    )
    scores = tail_scores[heads, tails]
    if kind == "shared":
        negatives = np.sort(tail_scores[pairs[:, 0], pairs[:, 1]].astype(np.float32))
        for depth in (20, 100):
            expected = np.mean(scores.astype(np.float32) > negatives[-depth])
            assert found[f"test_hits@{depth}"] == pytest.approx(expected)
        return
    ranks = list(map(rank, scores, tail_scores[heads[:, None], others["tail_neg"]]))
    if "relation" in split:
        ranks += map(
            rank, head_scores[heads, tails], head_scores[others["head_neg"], tails[:, None]]
        )
    assert found["test_mrr"] == pytest.approx(np.mean(1 / np.array(ranks)))
    assert found["test_hits@3"] == pytest.approx(np.mean(np.array(ranks) <= 3))


@pytest.mark.exactly_ranks(2)
@pytest.mark.long
def test_recommendations_find_planted_tastes_far_better_than_popularity(comm, shared):
    rng = np.random.default_rng(0)
    chances = np.where(np.arange(300)[:, None] % 10 == np.arange(200) % 10, 0.5, 0.005)
    buys = pd.DataFrame(np.argwhere(rng.random((300, 200)) < chances), None, ["user", "item"])
    later = buys.groupby("user").sample(2, random_state=0)
    write_table(comm, shared / "buys.csv", **(known := buys.drop(later.index)))
    words = "--edges user:buys:item=buys.csv --task link --undirected --num-epochs 4"
    train_with(comm, shared / "run", "graph", *words.split())
    top = predicted(comm, "--top-k 10").rename(columns={"src": "user", "dst": "item"})
    assert len(top) == 3000 and top.merge(known).empty
    popularity = later.item.isin(known.item.value_counts().index[:10]).mean()
    assert len(top.merge(later)) / len(later) > max(0.6, 5 * popularity)


@pytest.mark.long
def test_a_relation_that_holds_the_predicted_pairs_among_others_gets_a_warning(comm, shared, capfd):
    write_shop(comm, shared)
    users, items = np.divmod(np.arange(200), 20)
    write_table(comm, shared / "views.csv", user=users, item=items)
    train(
        comm,
        shared,
        "--edges user:buys:item=buys.csv --edges user:views:item=views.csv "
        "--undirected --target buys",
    )
    said = comm.allreduce(capfd.readouterr().err)
    assert said.count("of the pairs of") == said.count("100% of the pairs of user:buys:item") == 1


def test_a_relation_and_its_reverse_are_one_target(comm):
    graph = academic_graph()
    edges = graph[WRITES]["edge_index"]
    graph = {
        WRITES: {"edge_index": edges},
        ("paper", "written_by", "author"): {"edge_index": edges[::-1]},
    }
    with Guard(comm) as guard:
        own = Graph(guard, write_store(guard, graph, "store"), task="link")
        batches = list(filter(None, guard.steps(own.loader("train", [2], 999))))
    assert [list(batch.edge_label) for batch in batches] == [[WRITES]]
