"""x log x, with derivatives that stay finite at x = 0."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Mass = Float[Array, "*entries"]


@jax.jit
def x_log_x(x: Mass) -> Mass:
    """0 at 0, where its slope is that at the smallest positive float."""
    return _x_log_x(x)


@jax.custom_jvp
def _x_log_x(x: Mass) -> Mass:
    return x * _log(x)


@_x_log_x.defjvp
def _x_log_x_jvp(primals: tuple[Mass], tangents: tuple[Mass]) -> tuple[Mass, Mass]:
    return _x_log_x(*primals), (_log(*primals) + 1) * tangents[0]


@jax.custom_jvp
def _log(x: Mass) -> Mass:
    return jnp.log(jnp.maximum(x, jnp.finfo(x.dtype).tiny))


@_log.defjvp
def _log_jvp(primals: tuple[Mass], tangents: tuple[Mass]) -> tuple[Mass, Mass]:
    [x] = primals
    # Half the exponent range is left for the factors that the chain rule will bring.
    return _log(x), tangents[0] / jnp.maximum(x, jnp.finfo(x.dtype).tiny ** 0.5)
