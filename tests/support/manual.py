"""Extracts the manual's examples, so that tests run the code that it shows."""

import re

from tests.support.running import ROOT


def example(name, folder, page="recipes"):
    (code,) = re.findall(rf"```python\n(# {re.escape(name)}.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    (folder / name).write_text(code)
    return folder / name
