import signal
import sys

import pytest

from bench import hosts as bench
from tests.support.common import ROOT

pytestmark = pytest.mark.newest


@pytest.mark.parametrize(("story", "codes"), [("living", [0, 0]), ("dying", [0, -signal.SIGKILL])])
def test_two_processes(story, codes, monkeypatch):
    monkeypatch.chdir(ROOT)
    address = bench.free_address()
    commands = [[sys.executable, "-m", "tests.support.peer", story, address, str(rank)] for rank in range(2)]
    assert bench.run_together(commands, seconds=90) == codes
