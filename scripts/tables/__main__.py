import sys

from scripts.tables import pages

for page, text in pages(sys.argv[1:]).items():
    page.write_text(text)
