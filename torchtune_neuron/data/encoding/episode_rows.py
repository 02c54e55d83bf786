"""Encodes the prompts of episodes. They list the tools, and an environment's `reset` may add text to them later."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from torchtune_neuron.data.encoding.encoder import Pending
from torchtune_neuron.data.encoding.method_rows import PromptEncoder, with_parts, without_bytes
from torchtune_neuron.data.encoding.omissions import USE_CHATML
from torchtune_neuron.data.encoding.store import IDENTITY
from torchtune_neuron.data.readers.rows import BadRow, Row
from torchtune_neuron.data.shapes.examples import Chat
from torchtune_neuron.tokenizers.replies import ReplyReader
from torchtune_neuron.utils.errors import UserError, suggest

_MARK = "Zq7resetZq7"  # a message that lets a prompt pass as not empty, since `reset` will write its text


class EpisodeEncoder(PromptEncoder):
    _tools: list[Any]  # of the row that is being rendered

    def _render(self, number: int, given: Row) -> Pending:
        assert self.options.tools is not None
        values = given.values
        row = values if isinstance(values, dict) else {}
        environment = self._environment_of(row, self.options.tools)
        self._tools = self.options.tools[environment]
        if self._tools and not self._reads_calls:  # no row is at fault
            raise UserError(f"The chat template ({self._format.description}) does not write tool calls. {USE_CHATML}.")
        stand_in = self._with_stand_in(row) if self.options.has_environment and row is values else None
        pending = super()._render(number, given._replace(values=stand_in or values))
        if not isinstance(chat := pending.example, Chat):
            raise BadRow("with tools or an environment, a row needs a prompt or messages, not plain text or token ids")

        extra, default = self._extras[number], self._format.system_prompt
        has_system = chat.messages[0]["role"] == "system"
        extra["prompt"] = list(map(with_parts, chat.messages))
        extra["episode"] = {"environment": environment, "variables": chat.variables}
        if stand_in:
            images = {"images": extra["columns"]["images"]} if "images" in extra["columns"] else {}
            columns = {name: without_bytes(row[name]) for name in row if name != "prompt"}
            extra["columns"] = self._for_rewards(columns | images, None)
        if self.options.has_environment:
            extra["episode"] |= {
                "row": {name: row[name] for name in row if name != "environment" or environment is None},
                "system": [{"role": "system", "content": default}] if default and not has_system else [],
            }
            # Rows with one prompt can be different tasks. A row that has nothing else gets its task from `reset`.
            extra[IDENTITY] = number if stand_in and row.keys() <= {"prompt", "environment"} else row
        return pending

    @cached_property
    def _reads_calls(self) -> bool:
        return ReplyReader(self._format).reads_calls

    @staticmethod
    def _environment_of(row: dict[str, Any], tools: Mapping[str | None, Any]) -> str | None:
        if None in tools:
            return None
        if not isinstance(name := row.get("environment"), str) or name not in tools:
            remedy = suggest(str(name), [str(choice) for choice in tools]).rstrip(".")
            raise BadRow(f"its 'environment' is {name!r}, which grpo.environment does not list. {remedy}")
        return name

    def _with_stand_in(self, row: dict[str, Any]) -> dict[str, Any] | None:
        """Returns a row that can be read in place of one whose prompt has no text. Returns None for any other row.

        As in TRL, a column such as `question` is not the prompt here, since `reset` may return it.
        """
        if self.shapes.builds_prompt or row.get("messages"):
            return None
        messages = row.get("prompt") or ""
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        if not (isinstance(messages, list) and all(map(_is_blank_or_system, messages))):
            return None
        answer = self.shapes.answer_column(row)
        kept = {name: row[name] for name in (answer, "system", "chat_template_kwargs") if name and name in row}
        if found := self.shapes.images.columns.find(row):
            kept |= {name: row[name] for name in found.columns}
        return kept | {"prompt": [*messages, {"role": "user", "content": _MARK}]}

    def _prompt_text(self, chat: Chat) -> str:
        given = [tool["function"]["name"] for tool in self._tools]
        for name in (tool.get("function", {}).get("name") for tool in chat.tools or ()):
            if name not in given:
                raise BadRow(
                    f"it lists the tool {name!r}, which nothing can run. Add that to grpo.tools, or ignore the column "
                    f"with {self.shapes.ignore_override('tools')}"
                )
        if chat.messages[-1]["content"] == _MARK:
            chat.messages.pop()
        chat.tools = self._tools or None
        self.report.note_chat(chat)  # again, so that the exported model records the tools
        return super()._prompt_text(chat)

    def _started_text(self, chat: Chat) -> str:
        raise BadRow("with tools or an environment, a prompt cannot end in the start of the assistant's message")


def _is_blank_or_system(message: Any) -> bool:
    if not (isinstance(message, dict) and isinstance(message.get("content"), str)):
        return False
    return message.get("role") == "system" or not message["content"].strip()
