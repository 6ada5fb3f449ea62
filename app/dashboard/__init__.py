"""The web pages: Jinja templates, one stylesheet, and JavaScript that only adds to them."""
