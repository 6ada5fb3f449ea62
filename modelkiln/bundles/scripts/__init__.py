"""Copied into the device bundle. They keep to Python 3.6, which JetPack 4 has."""
