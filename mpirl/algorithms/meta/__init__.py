"""Meta-RL: algorithms that train on many tasks, so as to adapt to a new one in a few episodes."""
