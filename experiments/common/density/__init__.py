"""Counting by density estimation: targets, samples, a network, its task and its predictor."""
