"""One dataset, read for every model of a lineup, with the measures that its rows call for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from torchtune_neuron.config import Config, GRPOConfig
from torchtune_neuron.config.loading import typed_config
from torchtune_neuron.config.method_configs import NO_DATASET
from torchtune_neuron.data.dataset import Dataset
from torchtune_neuron.evaluation import preferences, scoring
from torchtune_neuron.evaluation.answer_lines import Line, place_of, with_completions, with_rows
from torchtune_neuron.evaluation.coverage import require_same_context, require_same_rows, unscored_rows
from torchtune_neuron.evaluation.held_out import read_like
from torchtune_neuron.evaluation.lineup import Lineup
from torchtune_neuron.evaluation.mean_reward import Judge, MeanReward
from torchtune_neuron.evaluation.measures import Measures
from torchtune_neuron.generation.loading import LoadedModel, SavedModel
from torchtune_neuron.utils.console import log, quiet
from torchtune_neuron.utils.errors import UserError

Prepared = TypeVar("Prepared")


@dataclass(frozen=True, kw_only=True)
class Options:
    device: str = "auto"
    dtype: str = "auto"
    limit: int | None = None
    thought_tokens: int = scoring.THOUGHT_TOKENS
    generates: bool = True
    uses_rewards: bool = True
    keeps_answers: bool = False


class Outcome(NamedTuple):
    """One model's results on one dataset."""

    of_answers: Measures  # against the rows' own answers
    of_rewards: Measures
    lines: list[Line]

    def summary(self) -> dict[str, Any]:
        measures = Measures()
        for part in (self.of_answers, self.of_rewards):
            measures.update(part)
        measures.scores |= self.of_answers.scores  # its counts of rows come first
        return measures.summary()


class Exam:
    def __init__(self, lineup: Lineup, asked: dict[str, Any], judge: Judge | None, options: Options) -> None:
        """Reads the dataset of `asked`, which has config keys as the user gave them. No model's weights are loaded."""
        self._lineup, self._asked, self._judge, self._options = lineup, asked, judge, options
        self.readers = lineup.readers(asked.get("dataset"))
        self._configs: dict[str, Config] = {}
        self._answers: dict[str, Dataset] = {}
        self._rewards: dict[str, MeanReward] = {}
        if judge and asked.get("dataset") == NO_DATASET:  # an environment's own tasks have no answers
            self._prepare_rewards(judge)
            return
        try:
            self._answers = self._for_each(lineup.models, self._read_answers)
        except UserError as error:
            if not (judge and self._prepare_rewards(judge)):
                raise
            log.info(f"Only the reward is reported, since the rows do not read as prompts with answers: {error}")
        else:
            require_same_rows(self._answers)
            require_same_context({name: own for name, own in self._answers.items() if lineup.models[name].writes_text})
            if judge and (judge.is_asked_for or not any(map(self.has_pairs, self._answers))):
                self._prepare_rewards(judge)
        if self._rewards:
            require_same_rows({name: reward.dataset for name, reward in self._rewards.items()})

    def datasets(self, name: str) -> list[Dataset]:
        answers = [self._answers[name]] if name in self._answers else []
        return [*answers, self._rewards[name].dataset] if name in self._rewards else answers

    def has_pairs(self, name: str) -> bool:
        return name in self._answers and len(preferences.pairs_in(self._answers[name], self._options.limit)) > 0

    def reference_log_probs(self, name: str, reference: LoadedModel) -> np.ndarray:
        return preferences.reference_log_probs(reference, self._answers[name], self._options.limit)

    def take(self, name: str, loaded: LoadedModel, reference: np.ndarray | None = None) -> Outcome:
        """Scores a model. `reference` has the log-probabilities of the pairs under its reference model, if any."""
        of_answers, lines = self._against_answers(name, loaded, reference) if self._answers else (Measures(), [])
        if not (self._judge and name in self._rewards):
            return Outcome(of_answers, Measures(), lines)
        try:
            of_rewards, completions = self._rewards[name].measure(loaded)
        except UserError as error:
            if self._judge.is_asked_for or not self._answers:
                raise
            log.warning(f"The run's reward is left out for {name}. {error}")
            return Outcome(of_answers, Measures(), lines)
        is_one_turn = self._judge.is_greedy and not self._rewards[name].config.grpo.agent
        return Outcome(of_answers, of_rewards, with_completions(lines, completions) if is_one_turn else completions)

    def records(self, name: str, lines: list[Line], first: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Yields the lines for a file of answers, each after the columns of `first` and those of its row."""
        chat_format, reward = self._lineup.models[name].chat_format, self._rewards.get(name)
        config, dataset = (reward.config, reward.dataset) if reward else (self._configs[name], self._answers[name])
        return with_rows(lines, first, config, dataset, chat_format)

    def _for_each(self, models: dict[str, SavedModel], prepare: Callable[[str], Prepared]) -> dict[str, Prepared]:
        prepared: dict[str, Prepared] = {}
        for name in models:
            with quiet(when=bool(prepared or self._answers)):  # report on the data only once
                prepared[name] = prepare(name)
        return prepared

    def _read_answers(self, name: str) -> Dataset:
        model, config = self._lineup.models[name], typed_config(Config, self._asked)
        self._configs[name] = config
        if model.writes_text:
            return read_like(self.readers[name], config, model, "chats or pairs")
        try:
            return read_like(self.readers[name], config, model, "scored pairs")
        except UserError as error:
            raise UserError(f"{model.files.name} is a reward model, which is scored only on pairs. {error}") from None

    def _prepare_rewards(self, judge: Judge) -> bool:
        """Returns whether the rewards can judge these rows. A run's own may need columns that they do not have."""

        def prepare(name: str) -> MeanReward:
            config = typed_config(GRPOConfig, self._asked | {"grpo": judge.section, "max_steps": 1})
            return MeanReward(self._lineup.models[name], self.readers[name], config, judge, self._options.limit)

        policies = {name: model for name, model in self._lineup.models.items() if model.writes_text}
        try:
            self._rewards = self._for_each(policies, prepare)
        except UserError as error:
            if judge.is_asked_for:
                raise
            log.warning(f"The run's reward is left out. {error}")
        return len(self._rewards) == len(self._lineup.models)

    def _against_answers(
        self, name: str, loaded: LoadedModel, reference: np.ndarray | None
    ) -> tuple[Measures, list[Line]]:
        dataset, options = self._answers[name], self._options
        if self._lineup.models[name].writes_text:
            scores = scoring.evaluate(
                loaded,
                dataset,
                limit=options.limit,
                generates=options.generates,
                thought_tokens=options.thought_tokens,
                reference=reference,
            )
            measures, records = scores.measures, scores.records()
        else:
            ranked = preferences.of_reward_model(loaded, dataset, options.limit)
            measures = Measures({"samples": len(ranked.samples), **unscored_rows(dataset)})
            records = iter(ranked.records().items())
            measures.update(ranked.measures())
        lines = [Line(place_of(dataset, sample), found) for sample, found in records] if options.keeps_answers else []
        return measures, lines
