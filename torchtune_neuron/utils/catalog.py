"""The recipes and configs that ship with the package, found by listing their folders."""

from dataclasses import dataclass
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

    def built_in(self) -> dict[str, Path]:
        return {path.stem: path for path in sorted((_ROOT / self.folder).glob(f"*{self.suffix}"))}

    def find(self, name_or_path: str) -> Path:
        path, built_in = Path(name_or_path).expanduser(), self.built_in()
        if name_or_path in built_in:
            return built_in[name_or_path]
        if path.is_file():
            return path
        raise UserError(
            f"'{name_or_path}' is neither a file nor a built-in {self.kind}. {suggest(name_or_path, built_in)}"
        )


RECIPES = Catalog("recipe", "recipes", ".py")
CONFIGS = Catalog("config", "configs", ".yaml")
PROFILES = Catalog("hardware profile", "configs/hardware", ".yaml")
