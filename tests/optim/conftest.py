from tests.optim.support import device

__all__ = ["device"]
