"""Refuse a mistyped `opencl.device` before anything is measured. A driver can crash or hang, so a child asks it."""

import sys
from pathlib import Path

from ..errors import InputError
from ..processes import Command, Supervisor

TIMEOUT_SECONDS = 60
NOT_NAMES = ("auto", "gpu", "accelerator", "cpu")


def require_known(wanted: str, supervisor: Supervisor) -> None:
    """Raises InputError if there are devices and none has this name. Any other trouble is left to the arms' rows."""
    if wanted.lower() in NOT_NAMES:
        return
    answer = supervisor.scratch / "unknown-device"
    argv = [sys.executable, "-P", "-m", __name__, wanted, str(answer)]
    supervisor.run([Command(argv, answer.with_suffix(".log"))], TIMEOUT_SECONDS)
    if answer.exists():
        raise InputError(f"opencl.device: {answer.read_text(encoding='utf-8')}")


def main(wanted: str, answer: Path) -> None:
    from ...optim.opencl.devices import UnknownDevice, choose_device

    try:
        choose_device(wanted)
    except UnknownDevice as error:
        answer.write_text(str(error), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
