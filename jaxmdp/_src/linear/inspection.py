"""Telling users which solvers a call gets."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from jaxmdp._src.support.platform import whole_program


def solver_plans(function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[tuple[str, ...]]:
    """The linear solvers that `function(*args, **kwargs)` would use. Nothing is computed.

    A plan depends on the model's size and storage, on what a batch shares, and on the device.
    Its solvers run in turn, each only if those before it could not certify the answer.

    Args:
        function: one of jaxmdp's, a transform of one, or any function that calls them.
        *args: its arguments.
        **kwargs: its keyword arguments.

    Returns:
        The distinct plans, each a tuple of the names of its solvers.

    Raises:
        TypeError: if `function` cannot run under `jax.jit`.

    Example:
        >>> import jaxmdp as jm
        >>> jm.solver_plans(jm.solve, jm.examples.garnet(300, 2, 3), 0.9)
        [('richardson', 'dense_lu')]
    """
    program = whole_program(partial(function, *args, **kwargs))
    plans = dict.fromkeys(re.findall(r"\bplan:([\w,]+)", program))
    return [tuple(names.split(",")) for names in plans]
