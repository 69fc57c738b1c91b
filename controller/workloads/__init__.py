"""The controllers that create pods, and their shared components."""
