"""The best policy within budgets on its costs."""
