"""One module for each kind of hook: how its deliveries are proved, read and fetched."""

from app.senders.base import Event
from app.senders.huggingface import Push
from app.senders.mlflow import NewVersion
from app.senders.standard import SavedModel

KINDS: dict[str, type[Event]] = {"standard": SavedModel, "mlflow": NewVersion, "huggingface": Push}
