"""Graphs that have several types of node or of edge."""
