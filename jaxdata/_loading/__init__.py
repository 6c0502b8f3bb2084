"""From a step to arrays on devices. Imports base, order and datasets, and JAX lazily."""
