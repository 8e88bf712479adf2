"""Call a function in a child process, where a driver or a library can crash or hang at no cost."""

import pickle
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from ..config.errors import first_line
from ..machine.drivers import Findings
from .processes import Command, Supervisor

PROBE_SECONDS = 180

Answer = TypeVar("Answer")


class NoAnswer(Exception):
    """The function raised, or its process crashed or ran out of time. The message says how."""

    def __init__(self, message: str, timed_out: bool = False) -> None:
        super().__init__(message)
        self.timed_out = timed_out


def ask(function: Callable[..., Answer], *arguments: Any, timeout_s: float, env: Mapping[str, str] = {}) -> Answer:
    """The function, its arguments and its result are pickled."""
    with Supervisor() as supervisor:
        question, answer = supervisor.scratch / "question", supervisor.scratch / "answer"
        question.write_bytes(pickle.dumps((function, arguments)))
        argv = [sys.executable, "-P", "-m", __name__, str(question), str(answer)]
        ending = supervisor.run([Command(argv, supervisor.scratch / "log", env)], timeout_s)
        if not answer.exists():
            timed_out = ending is not None and ending.index is None
            raise NoAnswer(f"it hung for {timeout_s:g} s" if timed_out else f"it {ending}", timed_out)
        value, error = pickle.loads(answer.read_bytes())
    if error:
        raise NoAnswer(error)
    return value


def probe(function: Callable[..., Findings], *arguments: Any) -> Findings:
    """What a check of the drivers or of optional packages finds."""
    try:
        return ask(function, *arguments, timeout_s=PROBE_SECONDS)
    except NoAnswer as error:
        return Findings(problem=f"the check failed ({error}); reinstall its driver or package")


if __name__ == "__main__":
    try:
        asked, given = pickle.loads(Path(sys.argv[1]).read_bytes())
        reply: tuple[Any, str | None] = asked(*given), None
    except Exception as raised:
        reply = None, first_line(raised)
    Path(sys.argv[2]).write_bytes(pickle.dumps(reply))
