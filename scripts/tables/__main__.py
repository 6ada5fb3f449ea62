from scripts.tables import pages

for page, text in pages().items():
    page.write_text(text)
