"""The AdvancedStatefulSet controller. `plan` is pure, and `reconciler` does the I/O."""
