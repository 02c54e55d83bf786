"""Writes a saved model as a GGUF file, with a second one for its vision tower, and a Modelfile."""

import re
import shlex
import shutil
from contextlib import ExitStack
from pathlib import Path

import gguf

from torchtune_neuron.exporting.gguf_families import conversion_for
from torchtune_neuron.exporting.gguf_template import model_name
from torchtune_neuron.exporting.gguf_tensors import KINDS, PlannedFile, start_header
from torchtune_neuron.exporting.gguf_vocabulary import add_vocabulary
from torchtune_neuron.exporting.mmproj import Mmproj, is_vision, mmproj_for
from torchtune_neuron.exporting.modelfile import modelfile_text, require_replaceable
from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.planning.plan import gib
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError, suggest
from torchtune_neuron.utils.files import atomic_file


def export_gguf(saved: SavedModel, file: Path, quantize: str) -> None:
    """Writes `file`, and the others beside it. The checks that need no weights run before any weight is read."""
    if quantize not in KINDS:
        raise UserError(f"quantize cannot be {quantize!r}. {suggest(str(quantize), KINDS)}")
    if file.suffix.lower() != ".gguf" or file.is_dir() or not file.name.isprintable():
        raise UserError(f"The output must be a file that ends in .gguf, not {file}.")
    require_replaceable(modelfile := file.with_name("Modelfile"))
    if saved.adapter:
        saved.adapter.require_only_text_model()
    conversion = conversion_for(saved.base.architecture, saved.base.wrapper)
    header = start_header(gguf.MODEL_ARCH_NAMES[conversion.arch], model_name(file.stem), quantize)
    conversion.describe(header)
    add_vocabulary(header, saved)
    mmproj, mmproj_file = mmproj_for(saved), file.with_name(f"mmproj-{file.name}")
    text_shapes = {name: shape for name, shape in saved.base.shapes.items() if not is_vision(name)}
    plans = {file: PlannedFile(header, conversion, text_shapes, quantize)}
    if mmproj:
        plans[mmproj_file] = mmproj.plan(model_name(file.stem), quantize)
    ollama = modelfile_text(file.name, saved, mmproj_file.name if mmproj else None)
    size = sum(plan.size for plan in plans.values())
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        if (free := shutil.disk_usage(file.parent).free) < size:
            raise UserError(f"{file} will take {gib(size)}, and its disk has {gib(free)} free.")
        with ExitStack() as unfinished:  # so that a failure replaces none of the files
            unfinished.enter_context(atomic_file(modelfile)).write_text(ollama, encoding="utf-8")
            read, seed = (mmproj.saved if mmproj else saved).weights(), saved.base.rounding_seed(0)
            for path, plan in plans.items():
                plan.write(unfinished.enter_context(atomic_file(path)), read, seed)
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror or error}.") from None
    command = shlex.join(["ollama", "create", re.sub(r"[^\w.-]+", "-", file.stem), "-f", str(modelfile)])
    hint = f" The Modelfile beside it now names this file. For Ollama: {command}" if "\nFROM " in ollama else ""
    log.info(f"Saved {file} ({gib(plans[file].size)}).{hint}")
    if mmproj:
        _announce_images(mmproj, file, mmproj_file)


def _announce_images(mmproj: Mmproj, file: Path, mmproj_file: Path) -> None:
    options = ["--model", file, "--mmproj", mmproj_file, "--jinja", *mmproj.options()]
    log.info(f"Saved {mmproj_file}. For images: {shlex.join(['llama-server', *map(str, options)])}")
    log.warning(f"llama.cpp does not see an image exactly as training did. {' '.join(mmproj.differences())}")
