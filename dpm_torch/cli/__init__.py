"""The three commands. Only this package knows Hydra."""

import os

# On Linux each large tensor is fresh memory, and small pages make that slow. torch reads this at its first allocation.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
