"""One module for each family of failure messages. Each lists its `PHRASES`."""
