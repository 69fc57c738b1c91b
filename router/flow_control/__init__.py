"""Decides when a request is dispatched: the queue, its order, saturation and late binding."""
