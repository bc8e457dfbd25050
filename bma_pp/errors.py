"""The exceptions that the package raises on purpose."""


class BmaError(Exception):
    """Base of every refusal.

    The message names the model, the variable or column, the cause and the remedy.
    """
