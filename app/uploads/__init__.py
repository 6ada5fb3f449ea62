"""Models that are stored, and inspected, apart from any job."""
