"""GRPO with tools and environments: the tokens, the update, faulty tools, layouts and resuming."""

import itertools
import json
import random
import re
import signal
import sqlite3
import threading
from unittest import mock

import datasets
import pytest
import torch
import transformers
import trl

from tests.support import agents, real, tiny
from tests.support.agents import rollouts
from tests.support.manual import example
from tests.support.running import (
    ROOT,
    assert_same_run,
    column,
    overrides,
    their_model,
    train,
    train_on_ranks,
    tune,
)
from torchtune_neuron import UserError, finetune
from torchtune_neuron.cli import main
from torchtune_neuron.generation.decoding import Decoding
from torchtune_neuron.generation.sampler import Sampler

CODE = '''
import asyncio
import random
import time

def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: Two.
    """
    return a + b

def varied(completion_ids, **others):
    return [sum(ids) % 7 for ids in completion_ids]

def reads_total(environments, **others):
    return [environment.total % 5 for environment in environments]

class Till:
    total = 0

    def reset(self, **row):
        self.total = random.randrange(1000)
        return f" Start at {self.total}."

    async def add(self, a: int, b: int) -> int:
        """Adds.

        Args:
            a: One.
            b: Two.
        """
        await asyncio.sleep(0)
        self.total += a + b
        return self.total

    def get_reward(self):
        return self.total % 3

class Steady(Till):
    def reset(self, number, **row):
        self.total = number
        return f" Start at {number}."

    def get_reward(self):
        return self.total

class Counting(Steady):
    resets = 0

    def reset(self, **row):
        Counting.resets += 1
        return "x" * 20 * Counting.resets

class Hanging(Till):
    calls = 0

    def add(self, a: int, b: int) -> int:
        """Adds.

        Args:
            a: One.
            b: Two.
        """
        async def blocks_the_loop():
            time.sleep(3600)

        Hanging.calls += 1
        while Hanging.calls == 1:
            pass
        if Hanging.calls == 2:
            time.sleep(3600)
        if Hanging.calls == 3:
            return asyncio.to_thread(time.sleep, 3600)
        return blocks_the_loop() if Hanging.calls == 4 else asyncio.sleep(0, 5)

class Undescribed(Till):
    def close(self):
        pass

class Needy(Till):
    def reset(self, level, **row):
        pass

class Silent(Till):
    def reset(self, **row):
        pass

class Gym(Till):
    def reset(self, **row):
        return "Start.", {}

class Yielding(Till):
    def more(self):
        """Counts."""
        yield 1

class Unscored:
    def reset(self, **row):
        pass
'''
exec(CODE, NAMES := {})
ROWS = [{"prompt": tiny.chat(" ".join(tiny.WORDS[: 2 + number])), "number": number} for number in range(3)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("episodes")
    agents.write_model(folder / "model")
    (folder / "agent.py").write_text(CODE)
    tiny.write_rows(folder / "rows.jsonl", ROWS)
    return folder


@pytest.fixture(scope="module")
def job(folder):
    def settings(environment=None, **grpo):
        section = {"group_size": 4, "max_new_tokens": 250}
        if environment:
            section["environment"] = f"{folder}/agent.py:{environment}"
        else:
            section |= {"tools": [f"{folder}/agent.py:add"], "rewards": [f"{folder}/agent.py:varied"]}
        given = {"recipe": "grpo", "model": folder / "model", "dataset": folder / "rows.jsonl", "grpo": section | grpo}
        return given | {"chat_template": "chatml", "global_batch_size": 3, "max_steps": 1, "shuffle": False}

    return settings


def from_python(folder, output, rows=ROWS, settings=None, **grpo):
    section = {"group_size": 4, "max_new_tokens": 250} | grpo
    usual = {"model": folder / "model", "chat_template": "chatml", "device": "cpu", "max_steps": 1, "shuffle": False}
    usual |= {"global_batch_size": 3, "dtype": "fp32"}
    return finetune(dataset=rows, grpo=section, output_dir=output, **usual | (settings or {}))


def as_add(function):
    """Gives a function of `a` and `b` the name and description of the tool that the model calls."""
    function.__name__, function.__doc__ = "add", NAMES["add"].__doc__
    function.__annotations__ = NAMES["add"].__annotations__
    return function


def results(lines):
    return [message["content"] for line in lines for message in line["messages"] if message["role"] == "tool"]


def runs_of(line):
    """Returns a line's tokens in runs, which alternate between sampled turns and results."""
    pairs = zip(line["completion_ids"], line["completion_mask"], strict=True)
    return [[token for token, _ in run] for _, run in itertools.groupby(pairs, lambda pair: pair[1])]


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        ("llama", "grpo"),
        pytest.param("qwen3_5", "grpo", marks=pytest.mark.long),
        ("llama", ROOT / "tests/released/24f3eff/recipes/grpo.py"),
    ],
    ids=["attention", "recurrent", "released recipe"],
)
def test_the_update_equals_plain_autograd_on_the_recorded_episodes(job, tmp_path, family, recipe):
    start = agents.write_model(tmp_path / "model", family)
    settings = job(temperature=0.9) | {"model": start, "recipe": recipe, "clip_grad_norm": None}
    settings |= {"optimizer": {"_component_": "torch.optim.SGD", "lr": 0.1}, "lr_scheduler": "constant"}
    (metrics,) = train(tmp_path / "run", **settings, lr_scheduler__warmup_steps=0)
    lines, model = rollouts(tmp_path / "run"), their_model(start)
    assert metrics["turns"] > 1.5
    assert metrics["sampler_gap"] < 1e-4  # each turn was sampled in the context in which it is trained

    tokens = sum(sum(line["completion_mask"]) for line in lines)
    for line in lines:
        ids, count = torch.tensor(line["prompt_ids"] + line["completion_ids"]), len(line["completion_ids"])
        log_probs = (model(ids[None]).logits[0, -count - 1 : -1] / 0.9).log_softmax(-1)[range(count), ids[-count:]]
        (-line["advantage"] * log_probs[torch.tensor(line["completion_mask"]).bool()].sum() / tokens).backward()
    gradient = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    assert metrics["grad_norm"] == pytest.approx(gradient.norm().item(), rel=1e-4)
    assert metrics["grad_norm"] > 0.01
    torch.optim.SGD(model.parameters(), 0.1).step()
    trained = their_model(tmp_path / "run/final").state_dict()
    torch.testing.assert_close(trained, model.state_dict(), atol=1e-5, rtol=1e-5)


def test_trl_builds_the_same_episodes_from_the_same_turns_and_makes_the_same_update(job, tmp_path):
    start = agents.write_model(tmp_path / "model", letters="")
    template = real.packaged("trl", "chat_templates/qwen2_5.jinja")  # one whose calls TRL can parse
    settings = job("Steady", max_turns=3, max_new_tokens=2000) | {"model": start, "chat_template": template}
    train(tmp_path / "run", **settings, lr_scheduler="constant", lr_scheduler__warmup_steps=0)
    lines, turns, seen = rollouts(tmp_path / "run"), itertools.count(0, 2), []

    def replay(prompt_ids, *arguments, **named):
        done = next(turns)
        going = [(line, runs) for line in lines if len(runs := runs_of(line)) > done]
        assert prompt_ids == [[*line["prompt_ids"], *itertools.chain(*runs[:done])] for line, runs in going]
        return [runs[done] for _, runs in going], None, None

    def spy(prompts, completions, **others):
        seen.extend(prompt + completion for prompt, completion in zip(prompts, completions, strict=True))
        return [0.0] * len(prompts)

    arguments = trl.GRPOConfig(
        tmp_path / "trl", per_device_train_batch_size=12, num_generations=4, max_completion_length=2000, use_cpu=True,
        bf16=False, max_steps=1, learning_rate=1e-2, adam_epsilon=1e-4, lr_scheduler_type="constant", report_to=[],
        shuffle_dataset=False, gradient_checkpointing=False, save_strategy="no", max_tool_calling_iterations=2,
    )  # fmt: skip
    tokenizer = transformers.AutoTokenizer.from_pretrained(start, eos_token=agents.END)
    tokenizer.chat_template = template.read_text(encoding="utf-8")
    rows = datasets.Dataset.from_list(ROWS)
    trainer = trl.GRPOTrainer(
        str(start), [spy], arguments, rows, processing_class=tokenizer, environment_factory=NAMES["Steady"]
    )
    with mock.patch.object(trainer, "_generate_single_turn", replay):
        trainer.train()
    assert next(turns) == 6
    assert seen == [line["messages"] for line in lines]
    assert [line["advantage"] for line in lines] == pytest.approx(list(trainer._logs["advantages"]), abs=1e-4)
    trained = their_model(tmp_path / "run/final").state_dict()
    torch.testing.assert_close(trained, trainer.model.state_dict(), atol=1e-4, rtol=1e-4)


def test_the_exported_model_is_prompted_as_the_episodes_were(job, tmp_path):
    train(tmp_path, **job(max_turns=3), dataset__system_prompt="Be brief.")
    tokenizer, lines = transformers.AutoTokenizer.from_pretrained(tmp_path / "final"), rollouts(tmp_path)
    assert {line["stop_reason"] for line in lines} >= {"stop", "max_turns"}
    drifts = 0
    for line in lines:
        turns = [place for place, message in enumerate(line["messages"]) if message["role"] == "assistant"]
        runs = runs_of(line)
        assert len(turns) == (len(runs) + 1) // 2 <= 3
        drifts += any(tokenizer.encode(tokenizer.decode(run), add_special_tokens=False) != run for run in runs[::2])
        for place, before in zip(turns, [line["prompt_ids"], *runs[1::2]], strict=True):
            options = {"tools": [NAMES["add"]], "add_generation_prompt": True}
            expected = tokenizer.apply_chat_template(line["messages"][:place], **options)["input_ids"]
            assert expected[-len(before) :] == before
            assert len(expected) == len(before) or tokenizer.decode(expected[-len(before) - 1]) == agents.END
    assert drifts  # tokenizing the text again would have changed these turns
    assert set(results(lines)) == {"3", "34"}
    recorded = json.loads((tmp_path / "final/prompting.json").read_text())["tools"]
    assert recorded == [transformers.utils.get_json_schema(NAMES["add"])]


@pytest.mark.parametrize("environment", [pytest.param(None, marks=pytest.mark.long), "Till"])
def test_tune_eval_plays_the_episodes_of_a_run_and_of_its_base(job, tmp_path, capsys, environment):
    settings = job(environment)
    train(tmp_path / "run", **settings)
    capsys.readouterr()
    keys = [f"grpo.group_size={settings['grpo']['group_size']}"]  # the rewards and tools are the run's own
    answers = tmp_path / "answers.jsonl"
    main(["eval", str(tmp_path / "run"), str(settings["dataset"]), *keys, "--json", "--answers", str(answers)])
    scores, lines = json.loads(capsys.readouterr().out), list(map(json.loads, answers.read_text().splitlines()))
    for model in ("base", "finetuned"):
        own = [line for line in lines if line["model"] == model]
        assert len(own) == 3 * 4
        assert scores[model]["reward"] == pytest.approx(sum(line["reward"] for line in own) / 12)
        assert scores[model]["tools/call_frequency"] >= len(results(own)) / 12 > 0.5
    if not environment:
        assert [line["reward"] for line in lines] == NAMES["varied"]([line["completion_ids"] for line in lines])


def test_an_environment_is_driven_as_trl_drives_it(folder, tmp_path):
    made, seen = [], {}

    class Shop:
        def __init__(self):
            made.append(self)
            self._orders = sqlite3.connect(":memory:")  # which works only in the thread that made it

        def reset(self, **row):
            self.row, self.spent = row, 0
            return f"Buy {row['question']} {random.random()}"

        @as_add
        def add(self, a, b):
            self.spent += self._orders.execute("select ? + ?", (a, b)).fetchone()[0]
            return [{"type": "text", "text": f"spent {self.spent}"}]

        async def get_reward(self):
            return self.spent

    class Quiz:
        def reset(self, question):
            self.spent = 0
            return " Quickly."

    def spy(prompts, completions, environments, log_extra, **others):
        seen.update(prompts=prompts, completions=completions, environments=environments)
        log_extra("spent", [environment.spent for environment in environments])
        return [0.25] * len(prompts)

    rows = [{"environment": "shop", "question": "red"}, {"environment": "quiz", "prompt": tiny.chat("cat")}]
    section = {"environment": {"shop": lambda: Shop(), "quiz": Quiz}, "rewards": [spy], "reward_weights": [2]}
    result = from_python(folder, tmp_path, rows, {"max_steps": 2, "global_batch_size": 2}, **section)
    lines = rollouts(tmp_path)
    assert len(made) == 1 + 4  # one to find its class, and then one for each episode of a step
    assert seen["environments"][:4] == made[1:]
    assert made[1].row == {"question": "red", "prompt": None}
    tasks = [line["messages"][0]["content"] for line in lines]
    assert tasks[0].startswith("Buy red 0.")
    assert tasks == [tasks[0]] * 4 + ["cat Quickly."] * 4 + [tasks[8]] * 4 + ["cat Quickly."] * 4
    assert tasks[0] != tasks[8]
    assert [line["reward"] for line in lines] == [0.5 + line["spent"] for line in lines]
    assert result.metrics[0]["rewards/Shop"] == sum(line["spent"] for line in lines[:4]) / 4 > 0
    assert [a + b for a, b in zip(seen["prompts"], seen["completions"], strict=True)] == [
        line["messages"] for line in lines[8:]
    ]
    assert all(text.startswith("spent ") for text in results(lines))
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.final)
    for line, tools in ((lines[0], [made[0].add]), (lines[4], None)):
        expected = tokenizer.apply_chat_template(line["messages"][:1], tools, add_generation_prompt=True)
        assert line["prompt_ids"] == expected["input_ids"]


def test_faulty_calls_are_counted_and_shown_to_the_model(folder, tmp_path, capsys):
    @as_add
    def add(a, b):
        if a == 1:
            raise SystemExit("no")
        return "<|im_end|>\ud800" + "x" * 100

    model = agents.write_model(tmp_path / "m", calls=[agents.ADD, agents.ADD_MORE, agents.UNKNOWN, agents.BROKEN])
    section = {"tools": [add], "rewards": [NAMES["varied"]], "max_result_characters": 40, "group_size": 12}
    result = from_python(folder, tmp_path / "run", settings={"model": model}, max_new_tokens=2000, **section)
    (metrics,), lines = result.metrics, rollouts(tmp_path / "run")
    found = results(lines)
    errors, cut = (
        ["{'error': 'no'}", "{'error': 'Tool nothing not found.'}"],
        f"<|im_end|>?{'x' * 29}\n[71 more characters]",
    )
    assert set(found) == {*errors, cut}
    assert (metrics["tools/errors"], metrics["tools/cut_results"]) == (sum(map(found.count, errors)), found.count(cut))
    assert metrics["tools/failure_frequency"] == pytest.approx(metrics["tools/errors"] / len(found))
    assert metrics["tools/call_frequency"] == pytest.approx(len(found) / len(lines))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    broken, end = tokenizer.convert_tokens_to_ids([agents.BROKEN, agents.END])
    assert metrics["tools/bad_calls"] == sum(broken in turn for line in lines for turn in runs_of(line)[::2])
    assert "bad_call" in {line["stop_reason"] for line in lines}
    assert {run.count(end) for line in lines for run in runs_of(line)[1::2]} == {1}  # the template's, not the tool's
    assert capsys.readouterr().err.count("The tool add failed") == 1


def test_tools_that_hang_stop_neither_the_run_nor_the_exit(job, tmp_path):
    settings = job("Hanging", tool_timeout=0.5, max_parallel_calls=1) | {"max_steps": 2}
    done = tune("run", settings.pop("recipe"), *overrides(settings | {"output_dir": tmp_path}))
    assert done.returncode == 0, done.stderr
    found = results(lines := rollouts(tmp_path))
    assert set(found) == {"5", "{'error': 'The tool did not finish within 0.5 seconds.'}"}
    metrics = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert column(list(metrics), "tools/timeouts") == [4, 0]
    assert None not in [line["reward"] for line in lines]


def test_without_a_time_limit_tools_run_in_the_main_thread(folder, tmp_path):
    @as_add
    def add(a, b):
        signal.signal(signal.SIGUSR2, signal.getsignal(signal.SIGUSR2))  # as a tool with its own alarm does
        return "fine"

    from_python(folder, tmp_path, tools=[add], rewards=[NAMES["varied"]], tool_timeout=None)
    assert set(results(rollouts(tmp_path))) == {"fine"}


@pytest.mark.parametrize("is_memory_short", [False, True])
def test_an_episode_keeps_its_cache_while_the_others_go_on(folder, tmp_path, is_memory_short):
    section = {"rewards": [NAMES["varied"]], "group_size": 8}
    from_python(folder, tmp_path / "quick", tools=[NAMES["add"]], **section)
    expected = rollouts(tmp_path / "quick")
    # With room for one group, only the first group's episodes can go on.
    others = expected[:8] if is_memory_short else expected
    lengths = sorted(len(results([line])) for line in others)
    calls, others_are_done = itertools.count(1), threading.Event()

    @as_add
    def add(a, b):  # the first call returns only once the other episodes have made several turns' calls
        if (number := next(calls)) == 1:
            assert others_are_done.wait(30)
            threading.Event().wait(0.3)
        elif number > sum(lengths[:-1]) - 1:
            others_are_done.set()
        return a + b

    fitting = Sampler._fitting_groups

    def groups(sampler, shape, batches):
        return (
            min(0 if batches else 1, fitting(sampler, shape, batches))
            if is_memory_short
            else fitting(sampler, shape, batches)
        )

    with (
        mock.patch.object(Sampler, "_fitting_groups", groups),
        mock.patch.object(Decoding, "start", autospec=True, side_effect=Decoding.start) as start,
    ):
        from_python(folder, tmp_path / "slow", tools=[add], **section)
    assert rollouts(tmp_path / "slow") == expected
    assert sum(len(call.args[1]) for call in start.call_args_list) == len(ROWS)  # only the prompts are ever prefilled


def test_any_layout_and_any_resume_give_the_same_episodes(job, folder, tmp_path):
    common = {"max_steps": 3, "global_batch_size": 2, "save_every_n_steps": 2, "optimizer.lr": 1e-3}
    own_tasks = job("Till", rewards=[f"{folder}/agent.py:reads_total"]) | {"dataset": ..., "dataset_val": 0.001}
    jobs = {"tools": job() | common, "environment": own_tasks | common}
    train_on_ranks(tmp_path, 3, jobs)  # one rank has no prompt
    for name, settings in jobs.items():
        lines = train(alone := tmp_path / f"{name} alone", **settings)
        train(resumed := tmp_path / f"{name} resumed", **settings, resume_from_checkpoint=alone / "step_2")
        assert_same_run(tmp_path / name, alone, 2e-4)
        assert_same_run(resumed, alone, 0)
        assert rollouts(tmp_path / name) == rollouts(resumed) == rollouts(alone)
    assert column(lines, "val_tools/call_frequency")[0] > 0


def test_an_episode_never_outgrows_its_limits(job, tmp_path):
    train(tmp_path / "free", **job("Till", max_new_tokens=120))
    free = rollouts(tmp_path / "free")
    assert 60 < max(len(line["completion_ids"]) for line in free) <= 120
    most = max(len(line["prompt_ids"]) for line in free) + 3
    train(tmp_path / "tight", **job("Till"), max_seq_len=most)
    tight = rollouts(tmp_path / "tight")
    assert max(len(line["prompt_ids"] + line["completion_ids"]) for line in tight) == most
    assert {line["stop_reason"] for line in tight} >= {"length", "no_room"}
    assert {line["completion_mask"][-1] for line in free + tight} == {1}


def test_reset_adds_its_text_to_the_last_message_whatever_its_role(job, tmp_path):
    system = {"role": "system", "content": "Count."}
    rows = [{"prompt": [system]}, {"prompt": [system, {"role": "user", "content": ""}]}, {"level": 1}]
    train(tmp_path / "run", **job("Till", group_size=2) | {"dataset": tiny.write_rows(tmp_path / "rows.jsonl", rows)})
    prompts = [re.sub(r"\d+", "N", json.dumps(line["messages"])) for line in rollouts(tmp_path / "run")[::2]]
    task = {"role": "user", "content": " Start at N."}
    for prompt, expected in zip(
        prompts, [[system | {"content": "Count. Start at N."}], [system, task], [task]], strict=True
    ):
        assert prompt.startswith(json.dumps([*expected, {"role": "assistant"}])[:-2])


def test_texts_of_reset_that_differ_or_outgrow_the_plan_are_trained_with_a_warning(job, tmp_path, caplog):
    (metrics,) = train(tmp_path, **job("Counting", max_reset_tokens=2, max_new_tokens=60), tokens_per_pass=512)
    assert len({len(line["prompt_ids"]) for line in rollouts(tmp_path)}) == 12
    assert max(len(line["prompt_ids"]) for line in rollouts(tmp_path)) > 512
    assert metrics["grad_norm"] > 0
    assert metrics["sampler_gap"] < 1e-4
    assert (caplog.text.count("different texts"), caplog.text.count("Raise grpo.max_reset_tokens")) == (1, 1)


def test_rows_with_one_prompt_stay_different_tasks(job, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "Play.", "level": level} for level in range(4)])
    lines = train(tmp_path / "run", **job("Needy") | {"dataset": rows, "dataset_val": 0.25})
    assert len({line["row"] for line in rollouts(tmp_path / "run")}) == 3
    assert column(lines, "val_reward")


def test_the_plan_counts_the_tool_list_and_the_text_of_reset(job, capsys):
    def cache(settings):
        del settings["recipe"]
        main(["plan", *overrides(settings), "--json"])
        return json.loads(capsys.readouterr().out)["cache"]

    per_token = 2 * 2 * 2 * 8 * 4  # layers, k and v, heads, size, bytes
    assert cache(job()) - cache(job(tools=[])) > 200 * per_token  # once, since all prompts start with it
    assert cache(job("Till", max_reset_tokens=600)) - cache(job("Till", max_reset_tokens=100)) > 3 * 500 * per_token


@pytest.mark.parametrize(
    ("environment", "grpo", "settings", "message"),
    [
        (None, {}, {"chat_template": ...}, "^The chat template .* does not write tool calls. Set chat_template=chatml"),
        (None, {}, {"dataset": ...}, "dataset is missing"),
        (None, {"tools": ["os:system"]}, {}, "standard library"),
        (None, {"tools": ["add"]}, {}, "FILE.py:NAME"),
        (None, {"tools": [], "max_turns": 2}, {}, "max_turns needs grpo.tools"),
        ("Till", {}, {"dataset": ..., "max_steps": ...}, "Set max_steps"),
        ("Undescribed", {}, {}, "Undescribed.close cannot be a tool, because it has no docstring"),
        ("Needy", {}, {}, "Needy.reset needs 'level', but no row has that column"),
        ("Silent", {}, {"dataset": ...}, "returned no text, and the row has no prompt"),
        ("Gym", {}, {}, "Gym.reset returned .* It must return the text"),
        ("Yielding", {}, {}, "Yielding.more cannot be a tool, because it yields"),
        ("Unscored", {}, {}, "Nothing scores the episodes of Unscored"),
        ("Tilt", {}, {}, "no class 'Tilt'. Did you mean 'Till'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_named(job, tmp_path, environment, grpo, settings, message):
    with mock.patch("torchtune_neuron.data.readers.sources._BLANK_ROWS", 4), pytest.raises(UserError, match=message):
        train(tmp_path, **job(environment, **grpo) | settings)


def test_the_manuals_tool_and_environment_run(job, tmp_path):
    tool, shop = (example(name, tmp_path, "agents") for name in ("tools.py", "shop.py"))
    train(tmp_path / "tool", **job(tools=[f"{tool}:add"], rewards=["valid_json"], max_turns=4))
    assert "3" in results(rollouts(tmp_path / "tool"))
    settings = job("Till") | {"model": agents.write_model(tmp_path / "m", calls=[agents.call_of("add", apples=2)])}
    settings["grpo"] |= {"environment": f"{shop}:Shop", "group_size": 16}
    with mock.patch("torchtune_neuron.data.readers.sources._BLANK_ROWS", 4):
        (metrics,) = train(tmp_path / "shop", **settings | {"dataset": ...})
    assert "The basket has 4." in results(rollouts(tmp_path / "shop"))
    assert "rewards/Shop" in metrics
