"""The target that a user named, or else the GPU present."""

from fusion.errors import DeviceError
from fusion.targets import Target, find_target


def choose_target(name: str | None) -> Target:
    if name is not None:
        return find_target(name)
    from fusion.runtime.devices import present_target

    return present_target()


def target_if_any(name: str | None) -> Target | None:
    """For work that may turn out to need none."""
    try:
        return choose_target(name)
    except DeviceError:
        return None
