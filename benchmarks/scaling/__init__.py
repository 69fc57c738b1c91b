"""Autoscaling in closed loop: `inferlane_required_replicas` against the usual signals."""
