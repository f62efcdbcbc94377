"""MkDocs hooks: the reference of the commands is made from their own help."""

import re
import subprocess
import sys


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri != "reference/commands.md":
        return markdown
    command = [sys.executable, "-m", "typer", "feedrate.cli", "utils", "docs", "--name", "feedrate"]
    text = subprocess.check_output([*command, "--title", "Commands"], text=True)
    return re.sub(r"(?s)\*\*Commands\*\*:.*?(?=\n#)", "", text)  # The contents list them in full.
