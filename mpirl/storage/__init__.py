"""How state is declared, written to versioned files, and upgraded from older formats."""
