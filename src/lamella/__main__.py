"""`python -m lamella`, which is also how torchrun starts it."""

from lamella.cli import main

if __name__ == "__main__":
    main()
