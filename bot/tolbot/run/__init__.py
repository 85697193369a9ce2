"""The parent process of `tolbot run`: starts pytest, follows it, and asks for replays. Needs no torch."""
