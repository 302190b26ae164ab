"""The model as a function that JAX can differentiate, and what is fitted with it."""
