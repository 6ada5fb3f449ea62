"""The service against doing it by hand, and at larger sizes."""
