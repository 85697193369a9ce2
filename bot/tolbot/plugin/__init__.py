"""Inside pytest: its hooks, for a plain session, for a recorded run and for replays."""
