"""Optional dependencies, imported when a call first needs them."""

import importlib
from typing import Any


def need(module: str, extra: str) -> Any:
    """The imported `module`, or an error that names the `extra` that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {module.partition('.')[0]}. Install it with the extra jaxmdp[{extra}]: "
            f'in a checkout, pip install ".[{extra}]".',
            name=error.name,
        ) from error
