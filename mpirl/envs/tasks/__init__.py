"""Task families for meta-RL: environments with a hidden task, which `reset` can choose."""
