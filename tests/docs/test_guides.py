"""Every block of the README and of each guide runs, and prints what the page says."""

import json

import pytest

from tests.docs.reader import Reader
from tests.running import ROOT

pytestmark = pytest.mark.usefixtures("tensorrt")
GUIDES = sorted(page.stem for page in ROOT.glob("docs/guides/*.md"))


def test_the_readme(tmp_path, need):
    need("curl")
    need("make")
    readme = (ROOT / "README.md").read_text().replace("make test\n", "")
    with Reader(tmp_path) as reader:
        reader.follow(readme)
    for folder in ("out", "out/cli"):
        assert json.loads((tmp_path / folder / "report.json").read_text())["status"] == "succeeded"
    for engine in ("out/model.engine", "out/cli/model.engine", "out/curl.engine"):
        assert (tmp_path / engine).stat().st_size > 10_000


@pytest.mark.long
@pytest.mark.parametrize("name", GUIDES)
def test_a_guide(name, tmp_path, request):
    guide = (ROOT / f"docs/guides/{name}.md").read_text()
    urls = request.getfixturevalue("servers").fresh() if "_DATABASE_URL" in guide else {}
    with Reader(tmp_path, **urls) as reader:
        reader.follow(guide)
    reports = [json.loads(file.read_text()) for file in tmp_path.glob("out/*/report.json")]
    assert {report["status"] for report in reports} == {"succeeded"}


@pytest.mark.parametrize(
    "page",
    [
        "```sh\nfalse\ntrue\n```",
        "```sh\ntrue  # exits with 1\n```",
        "```python\nprint('one')\n```\n```text\ntwo…\n```",
        "```json\n{}\n```",
    ],
)
def test_the_reader_notices_a_page_that_is_wrong(page, tmp_path):
    with Reader(tmp_path) as reader, pytest.raises(AssertionError):
        reader.follow(page)
