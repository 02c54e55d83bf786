"""Small pieces of Go templates. These have few functions, so text is changed a byte at a time."""

from collections.abc import Mapping, Sequence

WHITE_SPACE = "\t\n\v\f\r "


def action(code: str) -> str:
    return f"{{{{ {code} }}}}"


def quoted(text: str) -> str:
    """Returns a Go string that is safe in a Modelfile, which has no escapes and drops unprintable characters."""
    escapes = {"\n": r"\n", "\\": r"\\", '"': r"\x22"}
    escaped = (escapes.get(char) or (char if char.isprintable() else rf"\U{ord(char):08x}") for char in text)
    return f'"{"".join(escaped)}"'


def printed(text: str) -> str:
    return action(quoted(text)) if text else ""


def choice(condition: str, then: str, otherwise: str = "") -> str:
    if then == otherwise:
        return then
    return action(f"if {condition}") + then + (action("else") + otherwise if otherwise else "") + action("end")


def switch(value: str, cases: Mapping[str, str], otherwise: str = "") -> str:
    """Returns actions that run the case whose key equals the string `value`."""
    keys: dict[str, list[str]] = {}
    for key, actions in cases.items():
        if actions != otherwise:
            keys.setdefault(actions, []).append(quoted(key))
    branches = [f"if eq {value} {' '.join(listed)} }}}}{actions}" for actions, listed in keys.items()]
    return "{{ " + "{{ else ".join(branches) + action("else") + otherwise + action("end") if branches else otherwise


def loop(over: str, *body: str) -> str:
    return action(f"range {over}") + "".join(body) + action("end")


def failure(reason: str) -> str:
    """Returns an action that fails the request. Ollama's error quotes the name of the missing template."""
    return action(f"template {quoted(reason)} $")


def trimmed(value: str, start: str, end: str) -> str:
    """Returns actions that set `$text` to `value` without the characters `start` and `end` at those ends."""

    def trim(characters: str, index: str, rest: str) -> str:
        condition = f"eq (index $text {index}) {' '.join(str(ord(char)) for char in characters)}"
        return loop("len $text", choice(condition, action(f"$text = {rest}"), action("break"))) if characters else ""

    last = "(len (slice $text 1))"
    return action(f"$text := {value}") + trim(start, "0", "slice $text 1") + trim(end, last, f"slice $text 0 {last}")


def json_writer(name: str, indent: int | None = None, as_python: bool = False, is_text: bool = False) -> str:
    """Defines a template that takes Go's compact JSON, and prints it as `json.dumps` or Python's `repr` would.

    With `is_text`, it takes the inside of a string.
    """

    def take(count: int) -> str:
        return action(f"$size = {count}")

    def replacing(changes: Mapping[str, str]) -> str:
        """Replaces any of several texts that have the same length."""
        size = len(next(iter(changes)))
        cases = {old: printed(new) + take(size) for old, new in changes.items()}
        return choice(f"and (eq $size 0) (ge (len $rest) {size})", switch(f"(slice $rest 0 {size})", cases))

    def first_of(*rules: str) -> str:
        return "".join(rules) + choice("eq $size 0", action("$char") + take(1))

    quote = printed("'" if as_python else '"') + action("$is_text = not $is_text") + take(1)
    inside = first_of(
        switch("$char", {'"': quote} | ({"'": printed("\\'") + take(1)} if as_python else {})),
        choice(
            f"eq $char {quoted(chr(92))}",
            replacing({"\\\\": "\\\\", '\\"': '"' if as_python else '\\"'})
            + replacing({rf"\u{ord(char):04x}": char for char in "<>&\u2028\u2029"}),
        ),
    )
    marks = {'"': quote, ":": printed(": ") + take(1), ",": printed(", ") + take(1)}
    rules: Sequence[str] = ()
    if as_python:
        rules = replacing({"true": "True", "null": "None"}), replacing({"false": "False"})
    if indent:
        rules = (replacing({"{}": "{}", "[]": "[]"}),)
        deeper = action("$char") + action(f"$line = print $line {quoted(' ' * indent)}") + action("$line") + take(1)
        back = action(f"$line = slice $line 0 (len (slice $line {indent}))") + action("print $line $char") + take(1)
        marks |= {"{": deeper, "[": deeper, "}": back, "]": back, ",": action('print "," $line') + take(1)}
    outside = first_of(*rules, choice("eq $size 0", switch("$char", marks)))
    return "".join(
        [
            action(f"define {quoted(name)}"),
            *map(action, ("$rest := .", f"$is_text := {str(is_text).lower()}", r'$line := "\n"')),
            loop(
                "len .",
                choice("not $rest", action("break")),
                *map(action, ("$char := slice $rest 0 1", "$size := 0")),
                choice("$is_text", inside, outside),
                action("$rest = slice $rest $size"),
            ),
            action("end"),
        ]
    )
