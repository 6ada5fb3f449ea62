"""The keys by which a job finds earlier results and recipes."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("result_key", sa.String()))
    op.add_column("jobs", sa.Column("recipe_key", sa.String()))
    op.create_index("ix_jobs_result_key_status", "jobs", ["result_key", "status"])
    op.create_index("ix_jobs_recipe_key_id", "jobs", ["recipe_key", "id"])
