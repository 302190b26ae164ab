"""Models as pytrees of layers. Weights are data; a layer's `__call__` is a pure function of them."""
