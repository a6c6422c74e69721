"""Facts about a network, each worked out in one place: likeness, repeats, liveness, causality, costs."""
