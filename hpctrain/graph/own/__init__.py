"""What a user's own layers get of a graph: batches, exact inference and predictions."""
