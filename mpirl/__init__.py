"""Reinforcement learning on CPU cores and batch queues, data-parallel over MPI."""
