"""Which of the processes that a test starts may have computed its operands."""

import ctypes.util
import subprocess
from contextlib import ExitStack
from pathlib import Path

from tolbot.capture.sites.code_kinds import CodeKinds
from tolbot.plugin.replay.programs import notice_programs


def test_a_query_is_not_a_program_that_computes():
    code_kinds, started = CodeKinds(Path(__file__).parent, []), []
    code_kinds.add_test_file(__file__)
    with ExitStack() as stack:
        notice_programs(stack, code_kinds, lambda: started.append(True))
        subprocess.run(["git", "--version"], check=True)
        ctypes.util.find_library("m")
        assert not started
        subprocess.run("git --version && true", shell=True, check=True)
        subprocess.run(args=["true"], check=True)
    assert len(started) == 2
