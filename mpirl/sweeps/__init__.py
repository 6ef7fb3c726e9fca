"""Many runs from one plan: a grid or a search of settings, each with several seeds."""
