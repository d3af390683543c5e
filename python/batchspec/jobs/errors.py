class JobError(Exception):
    """Stops the job, with a message that needs no traceback. A fault of one row is a ValueError instead."""
