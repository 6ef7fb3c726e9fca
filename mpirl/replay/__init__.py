"""This package holds the replay buffers, and the samplers that draw minibatches from them."""
