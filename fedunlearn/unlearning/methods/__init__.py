"""The built-in unlearning methods. Each module defines one `Method`, and registers it.

Importing this package must not import PyTorch or Flower, because `--help`, config validation and
the queue commands need the settings. A method therefore imports them inside its functions.
"""

from importlib import import_module

# In the order in which `--help` and `compare` list them.
for _module_name in (
    *("auto", "reset", "salsa", "random_mask", "retrain", "fast_retrain", "shrink_relearn"),
    *("finetune", "negate", "ssd", "fedquit", "npo", "puf", "pga", "federaser", "newton", "custom"),
):
    import_module(f"{__name__}.{_module_name}")
