"""What a model is asked to do with a batch: the base class and the built-in tasks."""
