"""Encrypts the secrets, and notes whose each job is and why work waits."""

import json
from functools import cache
from typing import Any

import sqlalchemy as sa
from alembic import context, op

revision = "0008"
down_revision = "0007"

TEXT, JSON = sa.String(), sa.JSON(none_as_null=True)
SECRETS: dict[str, dict[str, Any]] = {
    "jobs": {"callback": JSON},
    "subscriptions": {"secret": TEXT, "old_secret": TEXT, "url": TEXT},
    "callbacks": {"secret": TEXT, "url": TEXT},
    "hooks": {"secret": TEXT, "old_secret": TEXT, "settings": JSON},
    "deliveries": {"body": sa.LargeBinary()},
    "downloads": {"url": TEXT},
}


def upgrade() -> None:
    no: dict[str, Any] = {"nullable": False, "server_default": sa.false()}
    for table, action in (("jobs", "job.create"), ("uploads", "upload.create")):
        op.add_column(table, sa.Column("by_operator", sa.Boolean(), **no))
        op.execute(
            f"UPDATE {table} SET by_operator = TRUE WHERE id IN "
            f"(SELECT subject FROM audit_log WHERE actor = 'operator' AND action = '{action}')"
        )
    op.add_column("jobs", sa.Column("delayed_by", sa.String()))
    op.add_column("workers", sa.Column("trouble", sa.String()))
    op.add_column("workers", sa.Column("operator_only", sa.Boolean(), **no))
    op.execute("DELETE FROM sign_ins WHERE kind = 'link'")  # each of them was logged
    _encrypt()


def _encrypt() -> None:
    connection = op.get_bind()
    key = cache(context.config.attributes["secret_key"])  # a database without secrets needs none

    def encrypted(value: Any) -> bytes | str:
        is_bytes = isinstance(value, bytes)
        token: bytes = key().encrypt(value if is_bytes else json.dumps(value).encode())
        return token if is_bytes else token.decode()

    for name, kinds in SECRETS.items():
        columns = [sa.column(column, kind) for column, kind in kinds.items()]
        table = sa.table(name, sa.column("id", TEXT), *columns)
        rows = sa.select(table).where(sa.or_(*(column.is_not(None) for column in columns)))
        rows, last = rows.order_by(table.c.id).limit(100), ""
        while batch := connection.execute(rows.where(table.c.id > last)).mappings().all():
            for row in batch:
                values = {c: None if row[c] is None else encrypted(row[c]) for c in kinds}
                connection.execute(table.update().where(table.c.id == row["id"]).values(values))
            last = batch[-1]["id"]
