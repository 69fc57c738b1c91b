"""The specs of the kinds that create pods."""
