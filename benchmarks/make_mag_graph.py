#!/usr/bin/env python3
"""Write a seeded synthetic graph with ogbn-mag's types and counts, as one .npz file.

Only the papers have features and labels. Most edges stay inside a community, which sets a paper's
class, and a few nodes of each type have many edges. The keys are TYPE/ARRAY and SRC:REL:DST/ARRAY.
"""

import argparse

import numpy as np

NODES = {"paper": 736_389, "author": 1_134_649, "institution": 8_740, "field": 59_965}
EDGES = {
    "author:writes:paper": 7_145_660,
    "paper:cites:paper": 5_416_271,
    "paper:has_topic:field": 7_505_078,
    "author:affiliated_with:institution": 1_043_998,
}
FEATURES, CLASSES, INSIDE = 128, 349, 0.8


def make_graph(scale=1.0, seed=0):
    rng = np.random.default_rng(seed)
    counts = {name: max(CLASSES, int(count * scale)) for name, count in NODES.items()}
    cumulative = {name: rng.lognormal(0, 1.1, count).cumsum() for name, count in counts.items()}
    new_ids = {name: rng.permutation(count) for name, count in counts.items()}
    graph = {f"{name}/num_nodes": count for name, count in counts.items()}

    def nodes_at(name, places):
        return np.searchsorted(cumulative[name], places * cumulative[name][-1])

    for relation, count in EDGES.items():
        (src, _, dst), first = relation.split(":"), np.sort(rng.random(int(count * scale)))
        near = (np.floor(first * CLASSES) + rng.random(len(first))) / CLASSES
        second = np.where(rng.random(len(first)) < INSIDE, near, rng.random(len(first)))
        pairs = (
            new_ids[src][nodes_at(src, first)] * counts[dst] + new_ids[dst][nodes_at(dst, second)]
        )
        graph[f"{relation}/edge_index"] = np.stack(np.divmod(np.unique(pairs), counts[dst]))
    labels, papers = np.empty(counts["paper"], np.int64), counts["paper"]
    labels[new_ids["paper"]] = (cumulative["paper"] / cumulative["paper"][-1] * CLASSES).clip(
        max=CLASSES - 1
    )
    centres = rng.standard_normal((CLASSES, FEATURES), np.float32)
    features = rng.standard_normal((papers, FEATURES), np.float32) + 0.1 * centres[labels]
    train, val = np.split(rng.permutation(papers)[: int(0.86 * papers)], [int(0.855 * papers)])
    return graph | {
        "paper/x": features,
        "paper/y": labels,
        "paper/train_idx": train,
        "paper/val_idx": val,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out")
    parser.add_argument("--scale", type=float, default=1.0, help="1 gives 1.9 million nodes")
    args = parser.parse_args()
    np.savez(args.out, **make_graph(args.scale))
