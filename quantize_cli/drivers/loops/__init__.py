"""One file for each kind of generation loop. Adding a file here, with a `LOOP`, adds a kind."""

import functools
import importlib
import pkgutil

from quantize_cli.drivers.generation import Generation


@functools.cache
def all_loops() -> list[type[Generation]]:
    """Those with more files first, since a decoder alone would fit the folder of any."""
    names = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    found = [importlib.import_module(name).LOOP for name in names]
    return sorted(found, key=lambda loop: -len(loop.feeders))
