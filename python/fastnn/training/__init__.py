"""The training loop, its configuration and state, and callbacks."""
