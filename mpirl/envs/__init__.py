"""Making and checking environments, and translating their spaces to flat vectors."""
