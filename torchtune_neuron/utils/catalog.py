"""The recipes and configs that ship with the package, found by listing their folders."""

from dataclasses import dataclass, field
from pathlib import Path

from torchtune_neuron.utils.errors import UserError, suggest

_PACKAGE = Path(__file__).parents[1]
# In a wheel, recipes/ and configs/ are inside the package. In a checkout, they are beside it.
_ROOT = _PACKAGE if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent


@dataclass(frozen=True)
class Catalog:
    kind: str
    folder: str
    suffix: str
    other_names: dict[str, str] = field(default_factory=dict)  # each for the file of the given name

    def built_in(self) -> dict[str, Path]:
        files = {path.stem: path for path in sorted((_ROOT / self.folder).glob(f"*{self.suffix}"))}
        return {name: files[stem] for name, stem in self.other_names.items()} | files

    def find(self, name_or_path: str) -> Path:
        path, built_in = Path(name_or_path).expanduser(), self.built_in()
        if name_or_path in built_in:
            return built_in[name_or_path]
        if path.is_file():
            return path
        raise UserError(
            f"'{name_or_path}' is neither a file nor a built-in {self.kind}. {suggest(name_or_path, built_in)}"
        )


RECIPES = Catalog("recipe", "recipes", ".py", {"sft": "full_finetune_distributed"})
CONFIGS = Catalog("config", "configs", ".yaml")
PROFILES = Catalog("hardware profile", "configs/hardware", ".yaml")
