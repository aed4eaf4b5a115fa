"""Tables of nodes: the roles of their columns, their features, and their ids and labels."""
