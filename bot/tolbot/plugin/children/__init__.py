"""Support for checks in the processes that a test starts, such as the ranks of `mp.spawn`."""
