"""Scripts that a session sends into a sandbox, where Tailrace cannot be imported. Each import delays every response."""
