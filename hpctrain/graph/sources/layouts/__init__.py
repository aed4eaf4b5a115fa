"""The folders that OGB and DGL write."""
