"""Workers, holds on blobs, the metrics' tallies, and what processes tell each other."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.create_table(
        "facts",
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("value", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_facts"),
    )
    op.create_table(
        "tallies",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("amounts", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_tallies"),
    )
    op.create_table(
        "workers",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("pool", sa.String(), nullable=False),
        sa.Column("host", sa.String(), nullable=False),
        sa.Column("version", sa.String(), nullable=False),
        sa.Column("slots", sa.Integer(), nullable=False),
        sa.Column("machine", sa.JSON(), nullable=False),
        sa.Column("started_at", TIME, nullable=False),
        sa.Column("seen_at", TIME, nullable=False),
        sa.Column("live_until", TIME, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_workers"),
    )
    op.create_table(
        "blob_holds",
        sa.Column("holder", sa.String(), nullable=False),
        sa.Column("sha256", sa.String(), nullable=False),
        sa.Column("until", TIME, nullable=False),
        sa.ForeignKeyConstraint(["sha256"], ["blobs.sha256"], name="fk_blob_holds_sha256"),
        sa.PrimaryKeyConstraint("holder", "sha256", name="pk_blob_holds"),
    )
    op.create_index("ix_blob_holds_sha256", "blob_holds", ["sha256"])
    op.add_column("jobs", sa.Column("worker", sa.String()))
    op.create_index("ix_jobs_project_started_at", "jobs", ["project", "started_at"])
    op.create_index("ix_jobs_ended_at", "jobs", ["ended_at"])
    if op.get_bind().dialect.name == "postgresql":  # its B-trees take no long text
        op.drop_index("ix_jobs_id_project_name", "jobs")
        op.drop_index("ix_labels_key_value_job_id", "labels")
        op.create_index("ix_labels_value", "labels", ["value"], postgresql_using="hash")
