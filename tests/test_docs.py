"""The manual's code runs, and its generated page is current."""

import re

import pytest

from docs.primitives import table
from tests.helpers import ROOT, python

PAGES = {
    path.name: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if "```python" in text])
def test_the_code_runs(name, tmp_path):
    code = "\n".join(re.findall(r"```python\n(.*?)```", PAGES[name], re.S))
    tests = "".join(f"{test}(sp.cpu_mesh)\n" for test in re.findall(r"^def (test_\w+)", code, re.M))
    script = tmp_path / "page.py"
    script.write_text(f"import os\nos.chdir({str(tmp_path)!r})\n{code}\n{tests}print('finished')")
    assert python(str(script)).endswith("finished\n")


def test_links_lead_somewhere():
    for name, text in PAGES.items():
        for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", text):
            path = (ROOT if name == "README.md" else ROOT / "docs") / target
            assert path.exists(), (name, target)
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_table_of_primitives_is_current():
    assert PAGES["primitives.md"] == table() + "\n", "run `make docs`"
