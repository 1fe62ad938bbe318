"""Solving with what an earlier solve of the same small system left, as a derivative does.

These check nothing, so they are only for a γ that is not near 1.
"""

from jaxmdp._src.linear.group import Attempt, Group, Task
from jaxmdp._src.linear.system import Equation
from jaxmdp._src.support.arrays import matmul


def kept_inverse(group: Group, so_far: Attempt) -> Attempt:
    def solve(task: Task) -> Attempt:
        rhs = Equation.of(task.system, task.rhs).rhs
        inverse = task.factors.packed.reshape(len(rhs), len(rhs))
        solution = matmul(rhs, inverse) if group.options.transpose else matmul(inverse, rhs)
        return Attempt(solution, task.factors.is_inverse)

    return group.map_at_once(solve)


def kept_lu(group: Group, so_far: Attempt) -> Attempt:
    def solve(task: Task) -> Attempt:
        equation = Equation.of(task.system, task.rhs, group.options.dtype).magnified()
        solution = task.factors.solve(equation.rhs, group.options.transpose)
        return Attempt(solution / equation.unit, task.factors.is_set)

    return group.map_at_once(solve)
