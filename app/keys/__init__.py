"""Who may call the API, and how much each key and project may ask of it."""
