"""The pytest plugin's entry point. Every session loads it, so it imports nothing until it has work."""

from collections.abc import Generator
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tolbot")
    group.addoption(
        "--tolbot-seed", type=int, metavar="N", help="Seed each test as `tolbot run --seed N` does, to reproduce it."
    )
    group.addoption("--tolbot-job", type=Path, metavar="FILE", help="Used by `tolbot run`.")


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None]:
    """Starts the job or the seeding before any conftest is imported, since those may create inputs at import.

    This also runs before pytest-cov starts.
    """
    # pytest rewrites the assertions in a plugin's whole package. It would compile all of tolbot anew in each CI job.
    getattr(early_config.pluginmanager.rewrite_hook, "_must_rewrite", set()).discard("tolbot")
    options = early_config.known_args_namespace
    if options.tolbot_job:
        from tolbot.plugin.session import starting_job

        with starting_job(early_config, options.tolbot_job):
            return (yield)
    if options.tolbot_seed is not None:
        from tolbot.plugin.abort import abort_on_error

        with abort_on_error():
            from tolbot.plugin.seeding.seeds import Seeder

            early_config.pluginmanager.register(Seeder(options.tolbot_seed))
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    if config.option.tolbot_job is None and (config.rootpath / "tolerances.json").is_file():
        from tolbot.plugin.plain_pytest import register_apply_plugin

        register_apply_plugin(config)
