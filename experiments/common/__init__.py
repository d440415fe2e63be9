"""Networks, losses and metrics that several experiments use."""
