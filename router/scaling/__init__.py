"""Estimates the replicas that each server needs, for an autoscaler."""
