"""Hyperparameter search on Ray Tune: the space, a trial as an ordinary run, and the outcome."""
