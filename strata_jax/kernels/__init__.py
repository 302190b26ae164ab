"""The operations that models are made of: an exact XLA reference for each, and faster versions.

Shape letters, for the whole package:

    T rows of a window or chunk   B slots              P pages of S positions    V vocabulary
    d model width                 C residual streams   K, N columns and rows of a matrix
    E experts                     k experts of a row   F width of an expert
    H query heads                 G key/value heads    D width of a head         Dv of its values
    Hk, Hv delta-net key and value heads               Ds their width        L logged steps
    W rows of a window            R runs of rows       X channels of any other activation
"""
