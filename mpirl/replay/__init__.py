"""Replay buffers, and the samplers that draw from them."""
