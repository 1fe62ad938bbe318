"""Named models, from textbooks, benchmarks and economics."""

from jaxmdp.examples.economics import bus_engine, inventory
from jaxmdp.examples.gridworld import gridworld
from jaxmdp.examples.synthetic import exploration_chain, garnet
from jaxmdp.examples.textbook import forest, hands_on_mdp, hands_on_mrp, mars_rover

__all__ = [
    "bus_engine",
    "exploration_chain",
    "forest",
    "garnet",
    "gridworld",
    "hands_on_mdp",
    "hands_on_mrp",
    "inventory",
    "mars_rover",
]
