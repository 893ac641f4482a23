"""The lab for a choice: the user's where it fits, and otherwise a private one."""

from IPython.utils.capture import capture_output

from rankbook._core.devices import Option
from rankbook._features.explorer.choice import ChoiceError
from rankbook._lab import Lab, current

# One for all explorers, so that running a cell again does not leave a lab behind each time.
_private: Lab | None = None


def find(ranks: int, option: Option) -> Lab | None:
    if option.reason:
        raise ChoiceError(f"{option.backend} on {option.device} cannot run here: {option.reason}.")
    wanted = ranks, option.device, option.backend
    for lab in filter(None, (current(), _private)):
        records = lab._settings.watch and not lab._cluster.lost
        if records and (lab.world_size, lab.device, lab.backend) == wanted:
            return lab
    return None


def get(ranks: int, option: Option) -> Lab:
    global _private  # noqa: PLW0603
    lab = find(ranks, option)
    if lab is not _private:
        release()
    if lab is None:
        # What a widget's callback displays would end up in JupyterLab's log.
        with capture_output():
            lab = _private = Lab(ranks, backend=option.backend, device=option.device)
    return lab


def release() -> None:
    global _private
    lab, _private = _private, None
    if lab:
        lab.stop()
