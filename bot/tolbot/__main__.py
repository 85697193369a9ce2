"""The `tolbot` command."""

import sys


def main() -> None:
    try:
        if sys.argv[1:2] == ["run"]:
            from tolbot.cli.earlier_results import void_earlier_results
            from tolbot.cli.exits import ending_cleanly

            with ending_cleanly():
                void_earlier_results(sys.argv[2:])
        from tolbot.cli import app
    except KeyboardInterrupt:  # Typer deals with Ctrl-C from here on.
        sys.exit(130)
    app.main()


if __name__ == "__main__":
    main()
