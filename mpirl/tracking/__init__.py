"""Copies a run's log to the experiment trackers Weights & Biases and MLflow.

Each tracker's library runs in a child process, which follows `progress.csv`. So nothing that the
library or its server does can end, stall or change the training.
"""
