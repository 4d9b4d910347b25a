"""Running the `kiln` command in the test's own process."""

import json
import sys
from typing import NamedTuple

import pytest

from tensorkiln.cli import display, main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


def command_in(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(display, "_QUIET_SECONDS", 10**6)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(line, *more):
        monkeypatch.setattr(sys, "argv", ["kiln", *line.split(), *map(str, more)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        code = stop.value.code
        return Outcome(1, out, err + code) if isinstance(code, str) else Outcome(code, out, err)

    return run
