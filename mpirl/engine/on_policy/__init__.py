"""The machinery of algorithms that learn from fresh rollouts."""
