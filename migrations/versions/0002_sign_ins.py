"""The dashboard's sign-ins, and indexes for the filters of its list."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "sign_ins",
        sa.Column("digest", sa.String(), nullable=False),
        sa.Column("kind", sa.String(), nullable=False),
        sa.Column("key_digest", sa.String(), nullable=False),
        sa.Column("expires_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("project", sa.String(), nullable=False),
        sa.ForeignKeyConstraint(["project"], ["projects.name"], name="fk_sign_ins_project"),
        sa.PrimaryKeyConstraint("digest", name="pk_sign_ins"),
    )
    op.create_index("ix_jobs_target_id", "jobs", ["target", "id"])
    op.create_index("ix_jobs_failure_code_id", "jobs", ["failure_code", "id"])
    op.create_index("ix_jobs_id_project_name", "jobs", ["id", "project", "name"])
    op.drop_index("ix_labels_key_value", "labels")
    op.create_index("ix_labels_key_value_job_id", "labels", ["key", "value", "job_id"])
