"""From a pass's sizes to its launches. Start at preferences.py, which lists the algorithms of each pass."""
