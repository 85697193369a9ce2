"""`tolbot doctor --self-test`, which diagnoses correct and faulty kernels on the real device."""
