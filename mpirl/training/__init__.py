"""From options to a finished run: settings, the run folder, the loop and its checkpoints."""
