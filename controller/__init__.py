"""The control plane: it keeps the datastore current, writes status and runs the workloads."""
