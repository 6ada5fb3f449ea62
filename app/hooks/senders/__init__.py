"""One module for each kind of hook: how its deliveries are proved, read and fetched."""

from app.hooks.senders.base import Event
from app.hooks.senders.huggingface import Push
from app.hooks.senders.mlflow import NewVersion
from app.hooks.senders.standard import SavedModel

KINDS: dict[str, type[Event]] = {"standard": SavedModel, "mlflow": NewVersion, "huggingface": Push}
