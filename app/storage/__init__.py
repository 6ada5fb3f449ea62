"""The database, the store and the broker, which the API and the workers share."""
