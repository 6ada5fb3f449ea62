"""The scripts that go into reproducer.zip. Each stands alone, and never imports modelkiln."""
