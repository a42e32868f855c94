"""Collect garbage rarely, and not at exit, which saves up to 3 s in each of Flower's processes."""

import atexit
import gc

gc.set_threshold(200_000, 20, 20)
atexit.register(gc.freeze)
