"""Reads a spec's text, in the two steps that the commands and the service take."""

from modelkiln.contracts.parsing import read_fields, validate_spec


def parse_spec(text):
    return validate_spec(read_fields(text))
