"""Adds names to the audit log and to samples, a hook's refusals, and the forms that were sent."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

TEXT = sa.String()
NAMES = {"jobs": "name", "uploads": "filename", "keys": "name"}


def upgrade() -> None:
    op.add_column("audit_log", sa.Column("subject_name", TEXT))
    op.create_index("ix_audit_log_subject", "audit_log", ["subject"])
    for table, column in NAMES.items():
        op.execute(
            f"UPDATE audit_log SET subject_name = (SELECT {column} FROM {table} "
            f"WHERE {table}.id = audit_log.subject) WHERE subject IN (SELECT id FROM {table})"
        )
    op.add_column("jobs", sa.Column("samples_name", TEXT))
    if op.get_bind().dialect.name == "sqlite":
        op.create_index("ix_jobs_name_id", "jobs", ["name", "id"])
    else:
        op.create_index("ix_jobs_name", "jobs", ["name"], postgresql_using="hash")
    op.add_column("hooks", sa.Column("refusals", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("hooks", sa.Column("refusal", TEXT))
    op.add_column("hooks", sa.Column("refused_at", sa.DateTime(timezone=True)))
    op.execute(
        "UPDATE deliveries SET status = 'failed', reason = 'The model could not be downloaded.' "
        "WHERE status = 'accepted' AND EXISTS (SELECT 1 FROM downloads WHERE status = 'failed' "
        "AND delivery_id = deliveries.id AND created_at >= deliveries.begun_at)"
    )
    op.create_table(
        "form_posts",
        sa.Column("sign_in", TEXT, nullable=False),
        sa.Column("digest", TEXT, nullable=False),
        sa.Column("outcome", sa.JSON(none_as_null=True)),
        sa.PrimaryKeyConstraint("sign_in", "digest", name="pk_form_posts"),
        sa.ForeignKeyConstraint(
            ["sign_in"], ["sign_ins.digest"], name="fk_form_posts_sign_in", ondelete="CASCADE"
        ),
    )
