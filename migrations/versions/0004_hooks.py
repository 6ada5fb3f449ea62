"""Hooks, their deliveries, and the downloads that those lead to."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

TIME = sa.DateTime(timezone=True)


def _create(table: str, *own: sa.schema.SchemaItem) -> None:
    op.create_table(
        table,
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("project", sa.String(), nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        *own,
        sa.ForeignKeyConstraint(["project"], ["projects.name"], name=f"fk_{table}_project"),
        sa.PrimaryKeyConstraint("id", name=f"pk_{table}"),
    )


def _errand() -> list[sa.Column[Any]]:
    return [
        sa.Column("status", sa.String(), nullable=False),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("losses", sa.Integer(), nullable=False),
        sa.Column("lease_ends_at", TIME),
        sa.Column("sent_at", TIME),
        sa.Column("lane", sa.String(), nullable=False),
        sa.Column("due_at", TIME),
        sa.Column("begun_at", TIME, nullable=False),
        sa.Column("failures", sa.Integer(), nullable=False),
        sa.Column("tries", sa.JSON(), nullable=False),
    ]


def upgrade() -> None:
    for table in ("jobs", "callbacks"):
        op.add_column(table, sa.Column("delivery_id", sa.String()))
        op.create_index(f"ix_{table}_delivery_id", table, ["delivery_id"])
    _create(
        "hooks",
        sa.Column("secret", sa.String(), nullable=False),
        sa.Column("old_secret", sa.String()),
        sa.Column("old_secret_until", TIME),
        sa.Column("kind", sa.String(), nullable=False),
        sa.Column("settings", sa.JSON(none_as_null=True), nullable=False),
    )
    _create(
        "deliveries",
        *_errand(),
        sa.Column("hook_id", sa.String(), nullable=False),
        sa.Column("key", sa.String()),
        sa.Column("subject", sa.String()),
        sa.Column("reason", sa.String()),
        sa.Column("body", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(
            ["hook_id"], ["hooks.id"], name="fk_deliveries_hook_id", ondelete="CASCADE"
        ),
        sa.UniqueConstraint("hook_id", "key", name="uq_deliveries_hook_id_key"),
    )
    op.create_index("ix_deliveries_status_due_at", "deliveries", ["status", "due_at"])
    op.create_index("ix_deliveries_hook_id_id", "deliveries", ["hook_id", "id"])
    _create(
        "downloads",
        *_errand(),
        sa.Column("upload_id", sa.String(), nullable=False),
        sa.Column("delivery_id", sa.String()),
        sa.Column("url", sa.String(), nullable=False),
        sa.Column("sha256", sa.String()),
        sa.ForeignKeyConstraint(
            ["upload_id"], ["uploads.id"], name="fk_downloads_upload_id", ondelete="CASCADE"
        ),
        sa.ForeignKeyConstraint(
            ["delivery_id"], ["deliveries.id"], name="fk_downloads_delivery_id", ondelete="SET NULL"
        ),
    )
    op.create_index("ix_downloads_status_due_at", "downloads", ["status", "due_at"])
    op.create_index("ix_downloads_upload_id", "downloads", ["upload_id"])
    op.create_index("ix_downloads_delivery_id", "downloads", ["delivery_id"])
