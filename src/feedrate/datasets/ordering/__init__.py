"""Orders that are computed and never stored: a permutation, and the interleaving of a mix."""
