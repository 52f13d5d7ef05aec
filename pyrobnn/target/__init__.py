"""A model as a function: its structure, its density and the batches of its data."""
