"""Copied into the device bundle. They run on Python 3.6 and numpy 1.13, as JetPack 4 has."""
