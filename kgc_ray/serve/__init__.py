"""The HTTP API, the explorer, and their deployment on Ray Serve."""
