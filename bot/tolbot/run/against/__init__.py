"""`tolbot run --against`: replays checks on another commit's code, and names the changed line that matters."""
