"""Inside the test's process: figures of tensors, whatever they are for."""
