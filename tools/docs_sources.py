"""A MkDocs hook. A page may link to a file of the repository outside docs/, and the site gets a copy of it as text."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

LINK_UPWARDS = re.compile(r"(?<=\]\()\.\./[^)#\s]+")


def on_files(files: Files, config: Any) -> Files:
    docs = Path(config.docs_dir).resolve()

    def relink(page: File, link: str) -> str:
        target = (docs / page.src_uri).parent.joinpath(link).resolve()
        if target.is_relative_to(docs) or not target.is_file():
            return link  # MkDocs reports it, if it is broken
        copy = f"source/{target.relative_to(docs.parent)}.txt"
        if copy not in files.src_uris:
            # The byte order mark tells a browser the encoding.
            files.append(File.generated(config, copy, content=target.read_text("utf-8").encode("utf-8-sig")))
        return "../" * str(page.src_uri).count("/") + copy

    for page in files.documentation_pages():
        text = page.content_string
        for link in set(LINK_UPWARDS.findall(text)):
            text = text.replace(f"]({link})", f"]({relink(page, link)})")
        page.content_string = text
    return files
