"""TransferQueue's own interface, on top of the queue."""
