"""Task families: environments with a hidden task, which `reset` can choose."""
