"""Patching other libraries, and the private torch calls that several packages share."""
