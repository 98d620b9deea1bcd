"""The error for mistakes that the user can mend."""


class UserError(ValueError):
    """Bad input. The message names the cause and the remedy; the command line prints it and exits with 2."""
