"""One class for each kind of device. Importing this package or `select` imports no torch."""
