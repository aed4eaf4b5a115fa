"""The nodes' ids, labels and splits. Each rank holds those of its own share of the nodes."""
