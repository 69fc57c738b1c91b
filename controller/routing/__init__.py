"""The reconcilers that turn routes, servers and pods into the datastore and their status."""
