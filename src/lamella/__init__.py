"""Train and fine-tune PyTorch models on a laptop, one GPU or a cluster."""

from lamella.errors import UserError

__all__ = ["UserError"]
