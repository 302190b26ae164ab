"""The model as a differentiable function of its weights."""
