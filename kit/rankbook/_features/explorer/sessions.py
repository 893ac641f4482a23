"""The lab for a choice: the user's where it fits, and otherwise a private one."""

from collections.abc import Sequence

from IPython.utils.capture import capture_output

from rankbook._cluster.arguments import settings
from rankbook._cluster.feature import Feature
from rankbook._cluster.session import Session, current
from rankbook._core.devices import Option
from rankbook._features.explorer.choice import ChoiceError

# One for all explorers, so that running a cell again does not leave a lab behind each time.
_private: Session | None = None


def find(ranks: int, option: Option) -> Session | None:
    if option.reason:
        raise ChoiceError(f"{option.backend} on {option.device} cannot run here: {option.reason}.")
    wanted = ranks, option.device, option.backend
    for session in filter(None, (current(), _private)):
        records = session.settings.watch and not session.cluster.lost
        fits = records and (session.world_size, session.device, session.backend) == wanted
        # A call that the user has left open would pair with one of the explorer's.
        if fits and (session is _private or not session.unanswered()):
            return session
    return None


def get(
    ranks: int, option: Option, features: Sequence[Feature], found: Session | None = None
) -> Session:
    """What `find` has just `found` spares the ranks a second question."""
    global _private  # noqa: PLW0603
    session = found or find(ranks, option)
    if session is not _private:
        release()
    if session is None:
        # What a widget's callback displays would end up in JupyterLab's log.
        with capture_output():
            session = _private = Session(settings(features, ranks, option.backend, option.device))
    return session


def release() -> None:
    global _private
    session, _private = _private, None
    if session:
        session.stop()
