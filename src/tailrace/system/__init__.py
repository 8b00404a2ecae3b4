"""What Tailrace needs of the operating system: child processes, durable writes and the machine's limits."""
