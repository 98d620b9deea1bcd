"""Hugging Face models: building, loading, adapting and exporting them."""
