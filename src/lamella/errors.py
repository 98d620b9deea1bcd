"""The error for mistakes that the user can mend."""

_LONGEST_LINE = 1200
_KEPT_AT_EACH_END = 400


class UserError(ValueError):
    """Bad input. The message names the cause and the remedy; the command line prints it and exits with 2."""

    def __str__(self) -> str:
        return shorten(super().__str__())


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in a message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def plain_warning(message: Warning | str, *origin: object, **more: object) -> str:
    """The command line's `warnings.formatwarning`, which leaves out the place in the source."""
    return f"Warning: {shorten(str(message))}\n"


def shorten(message: str) -> str:
    """Cut the middle out of a line that quotes a huge value. The cause and the remedy stand at its ends."""

    def cut(line: str) -> str:
        left_out = len(line) - 2 * _KEPT_AT_EACH_END
        return f"{line[:_KEPT_AT_EACH_END]}[… {left_out:,} characters …]{line[-_KEPT_AT_EACH_END:]}"

    return "\n".join(cut(line) if len(line) > _LONGEST_LINE else line for line in message.split("\n"))
