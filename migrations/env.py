"""Runs the revisions on the connection that app.storage.database hands over."""

from typing import Any

from alembic import context

from app.storage.tables import Table

connection = context.config.attributes["connection"]


def belongs_here(item: Any, *_: object) -> bool:
    return bool(item.info.get("dialect", connection.dialect.name) == connection.dialect.name)


context.configure(
    connection=connection,
    target_metadata=Table.metadata,
    include_object=belongs_here,
    render_as_batch=True,  # SQLite alters a table only by copying it
    transactional_ddl=True,
)
with context.begin_transaction():
    context.run_migrations()
