"""A whole run: the suite, then the diagnosis of its failures."""

import signal
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tolbot.judge.scores.history import history_after, listed
from tolbot.model.equalities import drop_untraced_equalities
from tolbot.model.errors import InputError, TolbotError
from tolbot.model.files import write_atomically
from tolbot.model.results import Results
from tolbot.model.results_file import save_results
from tolbot.model.settings import Settings
from tolbot.model.text import terminal
from tolbot.protocol.job import Job
from tolbot.protocol.requirements import require_torch
from tolbot.run import driver
from tolbot.run.against.git import Revision
from tolbot.run.against.plan import Plan
from tolbot.run.seeds.trials import trying_other_inputs
from tolbot.run.suite import default_target, measure_suite


class Baseline(NamedTuple):
    """What a run is compared with: the base's results, and its code."""

    results: list[Results]
    revision: Revision | None


def measure(
    job: Job, results: Results, base: Baseline, out: Path, root: Path, settings: Settings, *, diagnose: bool
) -> None:
    """Runs the suite, diagnoses its failures if asked to, and writes the results to `out`.

    However the run ends, `out` says what was measured, and never holds an earlier run's pass.
    """
    _carry_history(results, base.results)
    save_results(out, results)
    log = out.with_name(f"{out.stem}.pytest.log")
    write_atomically(log, b"")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        require_torch()
        with tempfile.TemporaryDirectory(prefix="tolbot-", ignore_cleanup_errors=True) as temporary:
            scratch = Path(temporary)
            seconds_to_start = measure_suite(job, results, root, out, scratch, log, settings.timeout)
            with trying_other_inputs(results, job, scratch, settings.timeout) as flaky:
                if diagnose:
                    folder = root / results.run.root
                    against = base.revision and Plan(results, base.results, base.revision, folder, settings, scratch)
                    driver.diagnose(results, base.results, against, job, settings, scratch, seconds_to_start, flaky)
        results.complete = True
    except TolbotError as error:
        results.problem = str(error)
        raise
    except OSError as error:
        results.problem = str(InputError.of(error, "the run"))
        raise InputError(results.problem) from None
    except (KeyboardInterrupt, SystemExit):
        results.problem = "The run was interrupted."
        message = f"tolbot: interrupted. {out} holds the tests that ended, and is marked incomplete."
        print(terminal(message), file=sys.stderr)
        raise
    finally:
        results.run.target = results.run.target or default_target(results)
        _carry_history(results, base.results)
        drop_untraced_equalities(results)
        save_results(out, results)


def _carry_history(results: Results, base: list[Results]) -> None:
    """Copies the scores' history from the base's results for the same target, once the target's name is known."""
    results.history = listed(history_after([run for run in base if run.run.target == results.run.target]))
