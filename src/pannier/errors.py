"""Errors meant for users. Each message names the cause, with its numbers, and then the remedy."""


class PannierError(Exception):
    """Something went wrong that the message explains. Any other exception is a bug."""


class InvalidRequestError(PannierError):
    """The request can never succeed as it is written."""


class PromptTooLongError(InvalidRequestError):
    """The input does not fit the context."""


class InvalidAnswerError(PannierError):
    """The model's answer breaks a rule of its schema. Another try may keep it."""


class NotFoundError(PannierError):
    """No such model or blob."""


class NotAllowedError(PannierError):
    """The caller's key does not allow it."""


class BusyError(PannierError):
    """The server cannot take the request now; the same request may succeed later."""


class DoesNotFitError(PannierError):
    """The devices have too little memory."""


class RunnerError(PannierError):
    """A model could not be loaded or kept running."""


class StalePromptError(RunnerError):
    """The prompt's images were tokenized for an earlier runner, which had another limit for them."""
