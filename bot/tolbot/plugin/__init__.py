"""The pytest plugin: hooks for plain pytest, for a recorded run and for replays."""
