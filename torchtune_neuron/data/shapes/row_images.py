"""Joins a row's images to its chats, and refuses images that would not be trained."""

from pathlib import Path
from typing import Any

from torchtune_neuron.config.schema import DatasetSection
from torchtune_neuron.data.readers.rows import BadRow, Row
from torchtune_neuron.data.shapes.chat_images import IMAGE_TAG, attach_images, is_empty_part, lacks_its_image
from torchtune_neuron.data.shapes.column_names import ignore_override, overrides
from torchtune_neuron.data.shapes.examples import Example, chats_of
from torchtune_neuron.data.shapes.image_columns import IMAGE_ROLES, Found, ImageColumns
from torchtune_neuron.data.shapes.image_loader import ImageLoader, WebAddress
from torchtune_neuron.data.shapes.layouts import ColumnMap
from torchtune_neuron.data.shapes.marks import Refused
from torchtune_neuron.images import ImageSource
from torchtune_neuron.images.web import is_web_address
from torchtune_neuron.tokenizers.chat_format import TEXT_ONLY


class RowImages:
    def __init__(
        self, section: DatasetSection, key: str, *, refusal: str | None = TEXT_ONLY, fetches_urls: bool = False
    ) -> None:
        """`refusal` says why the model takes no images, or is None if it takes them."""
        self._key, self._refusal, self.fetches_urls = key, refusal, fetches_urls
        self._are_ignored = any(section.columns.get(role) == "" for role in IMAGE_ROLES)
        self.folder = Path(section.image_folder).expanduser().absolute() if section.image_folder else None
        self.columns = ImageColumns(section.columns, key, takes_images=not refusal)
        self.loader = ImageLoader(fetches_urls=fetches_urls)
        self._local_loader = ImageLoader()  # for columns that are not read, and are worth no download

    def assign(self, example: Example, values: dict[str, Any], found: Found | None) -> None:
        """Gives each chat the images of the `found` columns, without loading any."""
        chats = chats_of(example)
        parts = [part for chat in chats for message in chat.messages for part in message.get("images", ())]
        if parts and self._refusal:
            key = parts[0].get("message_key")
            ignoring = f" To ignore its key '{key}', set {ignore_override(self._key, key)}" if key else ""
            raise BadRow(f"a message has an image. {self._refusal}{ignoring}")
        if not found or not found.columns:
            return
        if parts and not found.is_certain and not any(map(is_empty_part, parts)):
            return  # the column says where the messages' own images came from
        name, listed = found.columns[0], self.columns.images_in(values, found.columns)
        ignoring = f"To ignore the column on purpose, set {ignore_override(self._key, name)}."
        is_link = isinstance(listed[0], str) and is_web_address(listed[0])
        if not chats and not found.is_certain and (self._refusal or is_link):
            return  # a document in a corpus may come with a link to its picture
        if self._refusal:
            raise Refused(f"'{name}' contains an image. {self._refusal} {ignoring}")
        if not chats:
            asking = f" {self.advice('text')}." if isinstance(example, str) else ""
            raise Refused(f"'{name}' contains an image, but the row is not a chat.{asking} {ignoring}")
        for chat in chats:
            chat.listed_images = listed

    def advice(self, answer_column: str) -> str:
        """Says how to train rows that have an image and an answer, but no question."""
        templates = overrides(f"{self._key}.format", prompt="What is in this image?", completion=f"{{{answer_column}}}")
        return f"To train '{answer_column}' as the answer to a question, add: {templates}"

    def load(self, example: Example, row: Row, layout: ColumnMap) -> None:
        """Replaces what the chats say of their images by the images' sources."""
        folder, chats = self.folder or row.folder, chats_of(example)
        if not any(chat.listed_images or any("images" in message for message in chat.messages) for chat in chats):
            if layout.unread and isinstance(row.values, dict):
                self.columns.refuse_unread({name: row.values.get(name) for name in layout.unread}, folder)
            if not (self._refusal or self._are_ignored) and any(lacks_its_image(chat.messages) for chat in chats):
                raise BadRow(f"the text has {IMAGE_TAG}, but the row has no image. List it in a column 'images'")
            return
        loaded: dict[int, ImageSource] = {}  # both chats of a pair have the same objects

        def load(given: Any) -> ImageSource:
            if id(given) not in loaded:
                loaded[id(given)] = self.loader.load(given, folder)
            return loaded[id(given)]

        try:
            for chat in chats:
                chat.messages = attach_images(chat.messages, chat.listed_images, load)
        except WebAddress as problem:
            raise Refused(f"{problem}. To download the images, set vision.fetch_urls=true.") from None
        except BadRow as problem:
            if str(problem).endswith("does not exist.") and not self.folder:
                raise BadRow(
                    f"{problem} If the images are in another folder, set {self._key}.image_folder. If "
                    f"the column has no images, set {ignore_override(self._key, 'NAME')}"
                ) from None
            raise

        def is_further(given: Any) -> bool:
            try:
                return self._local_loader.load(given, folder) not in loaded.values()
            except BadRow:
                return False

        if isinstance(row.values, dict):
            self.columns.refuse_further(row.values, layout.unread, is_further)
