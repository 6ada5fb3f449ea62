"""The certificate authorities that outgoing requests trust."""

from __future__ import annotations

import os
import ssl
from functools import cache
from pathlib import Path

import httpx


def check(private: Path) -> Path:
    """Raises ValueError unless the file holds certificates."""
    try:
        ssl.create_default_context(cafile=private)
    except ssl.SSLError:
        raise ValueError(
            f"{private} holds no certificate in the PEM format. To convert one that is in DER, "
            "run: openssl x509 -inform der -in FILE"
        ) from None
    except OSError as error:
        raise ValueError(f"cannot read {private}: {error.strerror}") from None
    return private


@cache
def context(private: Path | None) -> ssl.SSLContext:
    """Trusts the usual authorities, and those of the file."""
    trusting = httpx.create_ssl_context()
    if private:
        trusting.load_verify_locations(private)
    return trusting


@cache
def bundle(private: Path) -> str:
    """Gives the path of a file with the same authorities, since botocore takes only a path."""
    usual = context(None).get_ca_certs(binary_form=True)
    descriptor = os.memfd_create("authorities")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(private.read_bytes() + b"\n")
        file.writelines(ssl.DER_cert_to_PEM_cert(certificate).encode() for certificate in usual)
    return f"/proc/self/fd/{descriptor}"
