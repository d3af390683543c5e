class JobError(Exception):
    """Stops the job, with a message that needs no traceback. A fault of one row is a ValueError instead."""


def first_line(error: BaseException) -> str:
    """Shortens a library's message to what fits in one of ours."""
    return str(error).strip().partition("\n")[0][:400] or type(error).__name__
