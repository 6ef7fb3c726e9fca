"""The neural networks: MLPs, actors, critics, the image encoder and the input normalizer."""
