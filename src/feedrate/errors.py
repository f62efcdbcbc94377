"""The two ways in which feedrate fails. A message gives what happened and the way out."""


class InputError(ValueError):
    """A mistake in the call or in the input. Commands exit with status 2."""


class RunError(RuntimeError):
    """Something that was asked for correctly could not be done. Commands exit with status 1."""


def summarise(error: BaseException) -> str:
    """One line on an exception.

    torch re-raises a worker's exception with the whole traceback in the message. The last line of
    that is the cause.
    """
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if any("Traceback (most recent call last)" in line for line in lines):
        return lines[-1][:500]
    if isinstance(error, InputError | RunError):
        return " ".join(lines)
    return ": ".join([type(error).__name__, *([" ".join(lines)] if lines else [])])[:500]
