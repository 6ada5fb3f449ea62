"""Runs the revisions on the connection that app.database hands over."""

from alembic import context

from app.tables import Table

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=Table.metadata,
    render_as_batch=True,  # SQLite alters a table only by copying it
    transactional_ddl=True,
)
with context.begin_transaction():
    context.run_migrations()
