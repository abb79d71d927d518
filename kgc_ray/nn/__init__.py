"""Tokenizers, text encoders and the layers that they share."""
