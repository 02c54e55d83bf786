"""Scores a lineup of models on datasets, for `tune eval` and `evaluate`. Each model is loaded once."""

import json
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, reduce
from typing import Any

import numpy as np

from torchtune_neuron.checkpoint.run_folder import RunFolder
from torchtune_neuron.config import Config
from torchtune_neuron.config.loading import typed_config
from torchtune_neuron.data.dataset import Dataset
from torchtune_neuron.evaluation.comparison import record_scores
from torchtune_neuron.evaluation.exam import Exam, Options, Outcome
from torchtune_neuron.evaluation.held_out import apply_template_keys
from torchtune_neuron.evaluation.lineup import Lineup, mapping_of
from torchtune_neuron.evaluation.mean_reward import Judge
from torchtune_neuron.evaluation.reference import reference_of
from torchtune_neuron.evaluation.run_rewards import SAMPLING_KEYS, grpo_section
from torchtune_neuron.evaluation.scoring import THOUGHT_TOKENS
from torchtune_neuron.generation.loading import LoadedModel, SavedModel
from torchtune_neuron.training.rl.rewards import Reward
from torchtune_neuron.utils.console import log, quiet
from torchtune_neuron.utils.errors import UserError


class Evaluator:
    def __init__(self, lineup: Lineup, asked: dict[str, dict[str, Any]], options: Options) -> None:
        """Reads and checks all the data, before any model loads.

        `asked` has the config keys for each dataset, by its name. They differ only in the dataset's source.
        """
        if not any(model.writes_text for model in lineup.finetuned.values()):
            options = replace(options, generates=False)  # the base's answers would have none to be compared with
        self._lineup, self._options = lineup, options
        self._judge = self._judge_of(next(iter(asked.values())).get("grpo") or {}) if asked else None
        keys = {
            data: {"model": "unused"} | {key: value for key, value in own.items() if key != "grpo"}
            for data, own in asked.items()
        }
        for number, model in enumerate(lineup.models.values() if keys else ()):
            with quiet(when=number > 0):
                apply_template_keys(model, typed_config(Config, next(iter(keys.values()))))
        self._exams = {data: Exam(lineup, own, self._judge, options) for data, own in keys.items()}

    def datasets(self, name: str) -> list[Dataset]:
        return [dataset for exam in self._exams.values() for dataset in exam.datasets(name)]

    def score(self, name: str) -> tuple[dict[str, Outcome], LoadedModel]:
        """Returns a model's outcome on each dataset, and the loaded model."""
        references = self._references(name)
        loaded = self._load(self._lineup.models[name], name)
        return {data: exam.take(name, loaded, references.get(data)) for data, exam in self._exams.items()}, loaded

    def records(self, name: str, data: str, outcome: Outcome) -> Iterable[dict[str, Any]]:
        """Returns the lines for a file of answers."""
        first = {"model": name} | ({"file": data} if len(self._exams) > 1 else {})
        return self._exams[data].records(name, outcome.lines, first)

    def store(self, name: str, data: str, overrides: list[str], outcome: Outcome) -> None:
        """Saves the scores of a run's result in its folder, under everything that they depend on.

        Rewards get an entry of their own, so that the other scores line up with those of runs that have no rewards.
        """
        model, options = self._lineup.finetuned.get(name), self._options
        if not (model and model.run and model.files.folder in RunFolder(model.files.folder.parent).result_folders):
            return
        words = [word for word in overrides if not word.startswith(("grpo.", "grpo="))]
        if options.limit:
            words.append(f"--limit {options.limit}")
        if options.thought_tokens != THOUGHT_TOKENS:
            words.append(f"--thought-tokens {options.thought_tokens}")
        if exam := self._exams.get(data):  # a column mapping that is borrowed from another model counts as an option
            finetuned = self._lineup.finetuned.items()
            words += {mapping_of(exam.readers[other]) for other, own in finetuned if exam.readers[other] is not own}
        section = self._judge.section if self._judge else {}
        judged = [f"grpo.{key}={json.dumps(value, ensure_ascii=False)}" for key, value in section.items()]
        for measures, own_words in ((outcome.of_answers, words), (outcome.of_rewards, words + judged)):
            if measures.scores:
                record_scores(model.files.folder.parent, data, own_words, measures.summary())

    def _judge_of(self, given: Any) -> Judge | None:
        options = self._options
        if not (options.generates and options.uses_rewards):
            if given:
                raise UserError(
                    "A reward needs a model that writes responses, and cannot be combined with --no-generate or "
                    "--no-reward."
                )
            return None
        if not isinstance(given, dict):
            raise UserError(f"grpo must be a section with keys such as rewards, not {given!r}.")
        if not (section := grpo_section(self._lineup.finetuned, given)):
            return None
        if section.get("tools") or section.get("environment"):
            log.info("Tools are run only for the reward. The other scores compare one response with the row's answer.")
        is_greedy = not given.keys() & SAMPLING_KEYS
        return Judge(section, bool(given), is_greedy, options.device, options.dtype, cache(Reward.find))

    def _references(self, name: str) -> dict[str, np.ndarray]:
        """Returns the log-probabilities of each dataset's pairs under a model's reference, if it has one."""
        exams = {data: exam for data, exam in self._exams.items() if exam.has_pairs(name)}
        if not (exams and (reference := reference_of(self._lineup.models[name]))):
            return {}
        loaded = self._load(reference, name)
        return {data: exam.reference_log_probs(name, loaded) for data, exam in exams.items()}

    def _load(self, model: SavedModel, name: str) -> LoadedModel:
        fitted = reduce(lambda own, dataset: own.for_data(dataset), self.datasets(name), model)
        is_scoring = bool(self._exams) and not model.writes_text
        return fitted.load(self._options.device, self._options.dtype, scores=is_scoring)
