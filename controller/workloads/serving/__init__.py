"""The ModelServing controller.

A reconcile builds a `snapshot`, partitions its pods into `groups`, has the `planner` select the
units to create and delete, converts that plan to `steps`, and reports a `status`. Only `reconciler`
and `volcano` do I/O.
"""
