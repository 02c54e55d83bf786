"""Removes this machine's paths from the files that are uploaded. The local folder is not changed."""

import json
import os
import re
from pathlib import Path, PureWindowsPath
from typing import Any

from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.files import read_json, read_text
from torchtune_neuron.utils.hub import hub_origin

ADAPTER_CONFIG, BASE_KEY = "adapter_config.json", "base_model_name_or_path"
_PATH = re.compile(r"(/|~/|\.\.?/|file://|[A-Za-z]:[\\/]|\\\\)[^\n]+")
_PATH_KEY = re.compile(r"(.*_)?(paths?|files?|dir|folder|base_model|model_name|model_id|checkpoint)")
_TEXT_KEY = re.compile(r".*(tokens?|template|tokens_decoder)|content")  # a token such as `/think` is not a path
_PATH_IN_TEXT = re.compile(r"(?<![^\s`'\"(=\[])(~|/[\w.-]+)(/[\w.@+=~-]*[\w@+=~-])+")
_FENCED_PROMPT = re.compile(r"(^(`{3,})text\n.*?\n\2$)", re.MULTILINE | re.DOTALL)


def published_contents(folder: Path, base: str | None) -> dict[str, bytes]:
    """Returns new contents for the files that contain a local path. `base` is the user's Hub id for the base model."""
    contents: dict[str, bytes] = {}
    paths: set[str] = set()
    for file in sorted(folder.glob("*config.json")):
        original = read_json(file)
        public = _without_paths(original, "", paths)
        if file.name == ADAPTER_CONFIG:
            public |= _adapter_base(original, public, base)
            base = public.get(BASE_KEY)
        if public != original:
            contents[file.name] = (json.dumps(public, indent=2, ensure_ascii=False) + "\n").encode()
    if (file := folder / "README.md").is_file() and (card := _card(read_text(file), paths, base)) != read_text(file):
        contents[file.name] = card.encode()
    return contents


def _adapter_base(original: dict[str, Any], public: dict[str, Any], base: str | None) -> dict[str, Any]:
    named = original.get(BASE_KEY)
    if base:
        return {BASE_KEY: base} if base == named else {BASE_KEY: base, "revision": None}
    if not named or public.get(BASE_KEY) == named:
        return {}
    if origin := hub_origin(Path(named).expanduser()):
        return {BASE_KEY: origin[0], "revision": origin[1]}
    log.warning(
        f"The adapter's base is the local folder {named}, which is not published, so whoever loads the adapter must "
        "name its base. If that model is on the Hub, add --base-model with its id."
    )
    return {BASE_KEY: None}


def _without_paths(value: Any, key: str, found: set[str]) -> Any:
    """Returns a JSON value without the entries that are paths, and adds those paths to `found`."""
    if _TEXT_KEY.fullmatch(key):
        return value
    if isinstance(value, dict):
        found.update(item for name, item in value.items() if _is_path(name, item))
        return {name: _without_paths(item, name, found) for name, item in value.items() if not _is_path(name, item)}
    if isinstance(value, list):
        found.update(item for item in value if _is_path(key, item))
        return [_without_paths(item, key, found) for item in value if not _is_path(key, item)]
    return value


def _is_path(key: str, value: Any) -> bool:
    if not isinstance(value, str) or _TEXT_KEY.fullmatch(key):
        return False
    if key.endswith("name_or_path") and "://" not in value and (value.count("/") > 1 or os.path.isdir(value)):
        return True  # a relative path that cannot be a Hub id
    return bool(_PATH.fullmatch(value)) and (bool(_PATH_KEY.fullmatch(key)) or _is_on_this_machine(value))


def _is_on_this_machine(path: str) -> bool:
    parts = Path(os.path.expanduser(path)).parts
    return len(parts) > 2 and parts[0] == "/" and os.path.isdir(Path(*parts[:2]))


def _card(text: str, paths: set[str], base: str | None) -> str:
    """Returns the model card with each path shortened to its last part. The quoted system prompt is not changed."""
    if header := re.match(r"---\n(.*?\n)---(?=\n)", text, re.DOTALL):
        lines = header[1]
        if named := re.search(r"^base_model:(.*\n(?:[ -].*\n)*)", lines, re.MULTILINE):
            values = (line.strip(" -[]'\"") for line in re.split("[\n,]", named[1]))
            local = {value for value in values if _is_path(BASE_KEY, value)}
            paths = paths | local
            if local or base:
                lines = lines.replace(named.group(), f"base_model: {base}\n" if base else "")
        elif base:
            lines += f"base_model: {base}\n"
        text = f"---\n{lines}{text[header.end(1) :]}"
    pieces = _FENCED_PROMPT.split(text)  # text, a prompt, its fence, text, ...
    pieces[::3] = [_shortened(piece, paths) for piece in pieces[::3]]
    del pieces[2::3]
    return "".join(pieces)


def _shortened(text: str, paths: set[str]) -> str:
    for path in sorted((path for path in paths if PureWindowsPath(path).name), key=len, reverse=True):
        text = text.replace(path, PureWindowsPath(path).name)  # PureWindowsPath splits at either kind of slash
    return _PATH_IN_TEXT.sub(lambda match: match[2][1:] if _is_on_this_machine(match[0]) else match[0], text)
