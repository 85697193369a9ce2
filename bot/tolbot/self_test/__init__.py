"""`tolbot doctor --self-test`: right and wrong kernels on the real device, and the verdicts that they get there."""
