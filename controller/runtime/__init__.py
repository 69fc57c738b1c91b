"""The kind-independent runtime: controller, work queue, leader election and status writer."""
