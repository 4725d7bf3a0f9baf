"""Making large imports cheaper. These change the whole process, so they are only for one that is ours."""

import gc
from contextlib import suppress
from importlib import import_module

# By default it is 700, and the collector then takes a third of the time that importing transformers does.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def collect_garbage_seldom() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def import_frozen(module: str) -> None:
    """Import a module ahead of its use. The garbage collector is off meanwhile, and never walks its objects later."""
    gc.disable()
    with suppress(Exception):  # the code that needs the module fails again, for a caller who can show it
        import_module(module)
    gc.freeze()
    gc.enable()
