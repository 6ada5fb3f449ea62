"""Reports as documents, and the pages of their codes."""
