"""Pickles of models and results that outlive any rearrangement of the package.

A new pickle names only `restore`, a class and its fields. One from version 0.1.0 names the modules
of that version, so those names are registered here too.
"""

import copyreg
import dataclasses
import sys
from types import ModuleType
from typing import Any

import jax.numpy as jnp

from jaxmdp._src.average.long_run import AverageReward
from jaxmdp._src.average.optimal_gain import AverageSolution
from jaxmdp._src.constrained.budgets import ConstrainedSolution
from jaxmdp._src.control.solution import Solution
from jaxmdp._src.discount_path.path import DiscountPath
from jaxmdp._src.evaluate.evaluation import Evaluation
from jaxmdp._src.kernels import Dense, Factored, Overflow, Product, Table
from jaxmdp._src.model import MDP, MRP, Model, Sparse
from jaxmdp._src.model.labels import Labels
from jaxmdp._src.model.parts import Parts
from jaxmdp._src.model.policy import Softmax
from jaxmdp._src.model.structure import Kronecker, PostDecision
from jaxmdp._src.optimize.policy_gradient import Optimization
from jaxmdp._src.optimize.rprop import ResilientState
from jaxmdp._src.sampling.monte_carlo import Estimate
from jaxmdp._src.sampling.rollout import Rollout
from jaxmdp._src.sampling.single_step import Outcome
from jaxmdp._src.sampling.trajectories import Trajectories

_FIRST_HOMES: dict[str, list[type]] = {
    "control.average": [AverageSolution],
    "control.path": [DiscountPath],
    "control.solution": [Solution],
    "evaluation.average": [AverageReward],
    "evaluation.evaluate": [Evaluation],
    "evaluation.monte_carlo": [Estimate],
    "evaluation.rollout": [Rollout],
    "model.labels": [Labels],
    "model.parts": [Parts],
    "model.process": [MDP, MRP],
    "model.storage": [Sparse],
    "optimize.constraints": [ConstrainedSolution],
    "optimize.policy": [Optimization],
    "optimize.resilient": [ResilientState],
    "transitions.dense": [Dense],
    "transitions.table": [Overflow, Table],
}
"""Where version 0.1.0 kept each class."""

_CLASSES: dict[str, Any] = {cls.__name__: cls for home in _FIRST_HOMES.values() for cls in home}
_CLASSES |= {cls.__name__: cls for cls in (Factored, Kronecker, PostDecision, Product)}
_CLASSES |= {cls.__name__: cls for cls in (Outcome, Softmax, Trajectories)}


def restore(name: str, fields: dict[str, Any]) -> Any:
    """What `pickle` calls to rebuild an object. Stored files depend on this name and signature."""
    cls = _CLASSES[name]
    if cls is Kronecker:
        vars(product := Kronecker(1)).update(fields)
        return product
    return cls.of(**fields) if issubclass(cls, Model) else cls(**fields)


def _reduce(value: Any) -> tuple:
    if isinstance(value, Model):
        names = ["parts", "labels"]
    elif isinstance(value, Kronecker):
        names = ["factors", "columns"]
    elif isinstance(value, tuple):
        names = value._fields  # type: ignore[attr-defined]
    else:
        names = [field.name for field in dataclasses.fields(value)]
    return restore, (type(value).__name__, {name: getattr(value, name) for name in names})


class _FirstParts:
    """Version 0.1.0 had no dead ends."""

    def __new__(cls, *fields: Any) -> Any:
        *_, terminal, _, _ = fields
        return Parts(*fields, jnp.zeros_like(terminal))  # type: ignore[call-arg]


def _register() -> None:
    for home, classes in _FIRST_HOMES.items():
        package = f"jaxmdp.{home.partition('.')[0]}"
        sys.modules.setdefault(package, ModuleType(package))
        module = sys.modules[f"jaxmdp.{home}"] = ModuleType(f"jaxmdp.{home}")
        for cls in classes:
            setattr(module, cls.__name__, _FirstParts if cls is Parts else cls)
    for cls in _CLASSES.values():
        copyreg.pickle(cls, _reduce)


_register()
