"""Language models: one forward pass over the operations, and a runner of it for each back end."""
