"""Converting a model, with the steps that must know what it computes: folding rotations, and calibrating."""
