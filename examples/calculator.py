"""A calculator tool, and generated word problems that need it. docs/agents.md trains SmolLM2 on them.

python examples/calculator.py      # writes warm_up.jsonl, tasks.jsonl and held_out.jsonl
"""

import json
import operator
import random
import re
from pathlib import Path

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
PROBLEMS = {
    "A shop sold {a} pens in May and {b} in June. How many did it sell in all?": "+",
    "A train has gone {a} km and has {b} km to go. How long is its route?": "+",
    "A tank held {a} litres, and {b} leaked out. How many are left?": "-",
    "Mia had {a} coins and spent {b}. How many does she have now?": "-",
    "A hall has {a} rows of {b} seats. How many seats does it have?": "*",
    "Each of {a} boxes holds {b} nails. How many nails are there?": "*",
}


def calculate(expression: str) -> int:
    """Does arithmetic.

    Args:
        expression: Two whole numbers with +, - or * between them.
    """
    if not (found := re.fullmatch(r"\s*(\d+)\s*([-+*])\s*(\d+)\s*", expression)):
        raise ValueError("Write two whole numbers with +, - or * between them.")
    return OPERATORS[found[2]](int(found[1]), int(found[3]))


def problems(count, draw):
    """Yields distinct questions, each with the expression that answers it."""
    for a, b in zip(draw.sample(range(1000, 10000), count), draw.choices(range(100, 1000), k=count), strict=True):
        text, sign = draw.choice(list(PROBLEMS.items()))
        yield text.format(a=a, b=b), f"{a}{sign}{b}"


def demonstration(question, expression, uses_tool, tools):
    messages, value = [{"role": "user", "content": question}], calculate(expression)
    if uses_tool:
        call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": expression}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "name": "calculate", "content": str(value)})
    return {"messages": [*messages, {"role": "assistant", "content": f"It is {value}."}], "tools": tools}


def main():
    from torchtune_neuron.tools import schema_of

    made = list(problems(128 + 512 + 48, random.Random(0)))
    tasks = [{"prompt": question, "answer": calculate(expression)} for question, expression in made[128:]]
    # Half of the demonstrations answer at once, so the warm-up shows how to call the tool but not that it pays to.
    tools = [schema_of(calculate)]
    warm_up = [demonstration(*problem, number % 2, tools) for number, problem in enumerate(made[:128])]
    for name, rows in {"warm_up": warm_up, "tasks": tasks[:512], "held_out": tasks[512:]}.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


if __name__ == "__main__":
    main()
