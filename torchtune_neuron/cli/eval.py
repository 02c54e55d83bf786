"""Score models on held-out data or lm-eval tasks, next to the base model that they were finetuned from."""

import argparse
import json
import re
from importlib.util import find_spec
from os.path import expanduser, isfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchtune_neuron.cli.arguments import add_model, number
from torchtune_neuron.cli.data_files import as_override, open_output, read_dataset, require_free
from torchtune_neuron.utils.console import log, quiet, show
from torchtune_neuron.utils.errors import TuneError, UserError
from torchtune_neuron.utils.files import json_line

if TYPE_CHECKING:
    from torchtune_neuron.generation.loading import SavedModel

_MODEL_FILES = ("config.json", "adapter_config.json")
_MAPPINGS = ("columns", "format")
_GIVES_A_MAPPING = re.compile(
    r"""dataset(\.\d+)?(\.(columns|format)\b|=[{\[].*\b(columns|format)["']?\s*:)""", re.DOTALL
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "data",
        nargs="*",
        metavar="RUN | FILE | key=value",
        help="more runs to score, the held-out data, config keys for reading it, and grpo keys for its mean reward",
    )
    parser.add_argument("--base", help="the model to compare with (default: the one that the runs started from)")
    parser.add_argument("--no-base", action="store_true", help="do not score the base model")
    parser.add_argument("--no-generate", action="store_true", help="report only loss and perplexity")
    parser.add_argument("--limit", type=number(int, 1), help="score only this many samples, from the start")
    parser.add_argument("--thought-tokens", type=number(int, 0), help="the token limit for reasoning (default: 4096)")
    parser.add_argument("--answers", help="write the generated answers to this file")
    parser.add_argument("--tasks", help="lm-eval task names, separated by commas")
    parser.add_argument("--include-path", help="a folder of your own lm-eval tasks")
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")


def run(arguments: argparse.Namespace) -> None:
    from torchtune_neuron.checkpoint.run_folder import RunFolder
    from torchtune_neuron.evaluation.comparison import record_scores
    from torchtune_neuron.evaluation.coverage import require_same_rows
    from torchtune_neuron.evaluation.mean_reward import MeanReward
    from torchtune_neuron.evaluation.scoring import THOUGHT_TOKENS, evaluate
    from torchtune_neuron.evaluation.tables import score_report

    others = [word for word in arguments.data if _names_a_model(word)]
    words = [word for word in arguments.data if word not in others]
    sources = [word.removeprefix("dataset=") for word in map(as_override, words) if word.startswith("dataset=")]
    _check(arguments, words, sources)
    if arguments.tasks:
        from torchtune_neuron.evaluation import harness

        tasks = arguments.tasks.split(",")
        manager = harness.task_manager(tasks, arguments.include_path)
    finetuned, base = _models([arguments.model, *others], arguments)
    models = ({"base": base} if base else {}) | finetuned
    readers = _readers(finetuned, words) if words else {}
    if words and not _asks_for_reward(words) and any(map(_played_episodes, finetuned.values())):
        log.warning(
            "No tool is run for these scores. For the mean reward of episodes, give the run's grpo keys again, as in "
            "grpo.tools=[tools.py:add] grpo.rewards=[last_number]."
        )
    datasets: dict[str, Any] = {}
    rewards: dict[str, MeanReward] = {}
    if words:
        for name, model in models.items():
            reader = readers.get(name, next(iter(readers.values())))
            with quiet(when=bool(datasets)):  # report on the data only once
                if _asks_for_reward(words):
                    overrides = sorted(map(as_override, words), key=lambda word: not word.startswith("dataset="))
                    how = arguments.device, arguments.dtype, arguments.limit
                    rewards[name] = MeanReward(model, reader, overrides, *how)
                datasets[name] = rewards[name].dataset if rewards else read_dataset("eval", model, reader, words)
        require_same_rows(datasets)
    if arguments.answers not in (None, "-"):
        require_free("--answers", Path(arguments.answers), datasets.values(), models.values())
    fitted = {name: model.for_data(datasets[name]) if datasets else model for name, model in models.items()}
    results: dict[str, dict[str, Any]] = {name: {} for name in models}
    answers: list[str] = []
    options = [word for word in map(as_override, words) if not word.startswith("dataset=")]
    thought_tokens = THOUGHT_TOKENS if arguments.thought_tokens is None else arguments.thought_tokens
    if arguments.limit:
        options.append(f"--limit {arguments.limit}")
    if thought_tokens != THOUGHT_TOKENS:
        options.append(f"--thought-tokens {thought_tokens}")
    # Scores are stored under their options, and a column mapping that is borrowed from another model counts as one.
    options += {_as_option(reader): None for name, reader in readers.items() if reader is not finetuned[name]}
    for name, model in models.items():
        loaded = fitted[name].load(arguments.device, arguments.dtype)
        if rewards:
            results[name], lines = rewards[name].measure(loaded)
            answers += [json_line({"model": name, **line}) for line in lines]
        elif datasets:
            scores = evaluate(
                loaded,
                datasets[name],
                limit=arguments.limit,
                generates=not arguments.no_generate,
                thought_tokens=thought_tokens,
            )
            results[name] |= scores.summary()
            answers += [json_line({"model": name, **turn.record()}) for turn in scores.turns]
        if arguments.tasks:
            results[name] |= harness.run_tasks(loaded, tasks, manager, arguments.limit)
        if (
            name in finetuned
            and model.run
            and model.files.folder in RunFolder(model.files.folder.parent).result_folders
        ):
            record_scores(model.files.folder.parent, sources[0] if sources else "lm-eval", options, results[name])
        del loaded
    if arguments.answers:
        with open_output(None if arguments.answers == "-" else arguments.answers) as output:
            output.writelines(answers)
    show(json.dumps(results, indent=2) if arguments.json else "\n".join(score_report(results)))


def _asks_for_reward(words: list[str]) -> bool:
    return any(word.startswith(("grpo.", "grpo=")) for word in map(as_override, words))


def _names_a_model(word: str) -> bool:
    """Returns whether `word` is the folder of a run, a model or an adapter. It may be too long to be a path."""
    from torchtune_neuron.checkpoint.run_folder import RunFolder

    folder = Path(expanduser(word))
    return any(map(isfile, (RunFolder(folder).settings_file, *(folder / mark for mark in _MODEL_FILES))))


def _played_episodes(model: "SavedModel") -> bool:
    section = model.run.get("grpo")
    return isinstance(section, dict) and bool(section.get("tools") or section.get("environment"))


def _readers(models: "dict[str, SavedModel]", words: list[str]) -> "dict[str, SavedModel]":
    """Returns, for each model, the model whose dataset options are used to read the file.

    All models must get the same columns, or their scores would not be comparable. Each keeps its own prompt format,
    such as its system prompt.
    """
    # An empty value only ignores a column, so it does not count as a mapping.
    overrides = (word for word in map(as_override, words) if not word.endswith(("=", "=''", '=""')))
    if any(map(_GIVES_A_MAPPING.match, overrides)):
        return models
    mapped = {name: model for name, model in models.items() if _as_option(model)}
    if len({_as_option(model) for model in models.values()}) == 1:
        return models
    owner, reader = next(iter(mapped.items()))
    for name, model in models.items():
        can_borrow = name not in mapped and _prompt_options(model) == _prompt_options(reader)
        if not can_borrow and _as_option(model) != _as_option(reader):
            raise UserError(
                f"{owner} and {name} were trained on rows that were built in different ways ({_as_option(reader)}, and "
                f"{_as_option(model) or 'no mapping'}), so they would be scored on different text. Give one "
                "dataset.columns or dataset.format for both, or score each alone."
            )
    return {name: mapped.get(name, reader) for name in models}


def _prompt_options(model: "SavedModel") -> dict[str, Any]:
    return {key: value for key, value in model.dataset_options.items() if key not in _MAPPINGS and value != "plain"}


def _as_option(model: "SavedModel") -> str:
    """Returns the column mapping of a model's run as overrides. It is empty if columns were recognized by name."""
    given = {name: {k: v for k, v in model.dataset_options.get(name, {}).items() if v} for name in _MAPPINGS}
    return " ".join(f"dataset.{k}={json.dumps(v, sort_keys=True, ensure_ascii=False)}" for k, v in given.items() if v)


def _check(arguments: argparse.Namespace, words: list[str], sources: list[str]) -> None:
    if not (words or arguments.tasks):
        raise UserError("Name a file of held-out data, or lm-eval tasks with --tasks.")
    if len(sources) > 1:
        raise UserError(
            f"tune eval takes folders of models and one file, and got {sources[0]} and {sources[1]}. To compare with "
            "a model on the Hub, add --base MODEL. To score files together, write dataset=[A,B]."
        )
    if _asks_for_reward(words) and (arguments.no_generate or not sources):
        raise UserError("The grpo keys need a file of prompts to answer, and cannot be combined with --no-generate.")
    if arguments.answers and (arguments.no_generate or not words):
        raise UserError("--answers needs a file of data to answer, and cannot be combined with --no-generate.")
    if arguments.tasks and not find_spec("lm_eval"):
        raise UserError("--tasks needs lm-eval: pip install lm-eval")


def _models(names: list[str], arguments: argparse.Namespace) -> "tuple[dict[str, SavedModel], SavedModel | None]":
    """Returns the models by their column headings in the report, and the base model to compare them with."""
    from torchtune_neuron.evaluation.comparison import short_names
    from torchtune_neuron.generation.loading import SavedModel

    models = [SavedModel(name, base_model=arguments.base_model) for name in names]
    base = SavedModel(arguments.base) if arguments.base and not arguments.no_base else None
    if not (base or arguments.no_base):
        try:
            origins = [model.origin() for model in models]
            base = origins[0] if len({origin and origin.files.folder for origin in origins}) == 1 else None
        except TuneError as error:
            log.warning(f"The base model is left out. Name it with --base to include it. {error}")
    columns = short_names(names) if len(names) > 1 else ["finetuned" if base else "model"]
    return {"./base" if name == "base" else name: model for name, model in zip(columns, models, strict=True)}, base
