"""The examples need no GPU."""

import os

os.environ["TRITON_INTERPRET"] = "1"
