"""Changing the layers of a model into ours and back, and adapting the model around them."""
