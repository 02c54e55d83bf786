"""Writes a saved model as one GGUF file, a tensor at a time."""

import re
import shlex
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from torchtune_neuron.checkpoint.adapter import StoredAdapter
from torchtune_neuron.checkpoint.rounding import for_dtype
from torchtune_neuron.exporting import q8_0
from torchtune_neuron.exporting.gguf_families import Conversion, conversion_for
from torchtune_neuron.exporting.gguf_template import model_name
from torchtune_neuron.exporting.gguf_vocabulary import add_vocabulary
from torchtune_neuron.exporting.modelfile import modelfile_text, require_replaceable
from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.planning.plan import gib
from torchtune_neuron.utils.console import log, progress
from torchtune_neuron.utils.errors import UserError, suggest
from torchtune_neuron.utils.files import atomic_file

Kind = gguf.GGMLQuantizationType
_KINDS = {"q8_0": Kind.Q8_0, "f16": Kind.F16, "bf16": Kind.BF16, "f32": Kind.F32}
_NARROW_FLOATS = {Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}
_KEPT_WIDE = ("ffn_gate_inp", "conv", ".bias", "per_layer_model_proj")  # llama.cpp reads these in fp32 only
_ELEMENTS_AT_ONCE = 1 << 22


def export_gguf(saved: SavedModel, file: Path, quantize: str) -> None:
    """Writes `file`, and a Modelfile beside it. The checks that need no weights run before any weight is read."""
    if quantize not in _KINDS:
        raise UserError(f"quantize cannot be {quantize!r}. {suggest(str(quantize), _KINDS)}")
    if file.suffix.lower() != ".gguf" or file.is_dir() or not file.name.isprintable():
        raise UserError(f"The output must be a file that ends in .gguf, not {file}.")
    require_replaceable(modelfile := file.with_name("Modelfile"))
    if saved.files is not saved.base.files:  # it is an adapter
        StoredAdapter(saved.files).require_only_text_model()
    conversion = conversion_for(saved.base.architecture)
    writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[conversion.arch])
    writer.add_name(model_name(file.stem))
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if quantize == "f32" else f"MOSTLY_{quantize.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    conversion.describe(writer)
    add_vocabulary(writer, saved)
    ollama = modelfile_text(file.name, saved)

    # The header lists every tensor, so the conversion runs first on shapes alone.
    shapes, kinds, size = saved.base.shapes, {}, 0
    blanks = _converted(conversion, shapes, lambda name: torch.empty(shapes[name], device="meta"))
    dtypes: dict[str, torch.dtype] = {}  # the dtype to which each of the model's tensors is rounded
    for source, name, tensor in blanks:
        kinds[name] = _kind_of(name, tensor, _KINDS[quantize])
        dtypes[source] = _NARROW_FLOATS.get(kinds[name], torch.float32)
        in_bytes = gguf.quant_shape_to_byte_shape(tuple(tensor.shape), kinds[name])
        writer.add_tensor_info(name, in_bytes, np.dtype("u1"), int(np.prod(in_bytes)), kinds[name])
        size += int(np.prod(in_bytes))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        if (free := shutil.disk_usage(file.parent).free) < size:
            raise UserError(f"{file} will take {gib(size)}, and its disk has {gib(free)} free.")
        read, seed = saved.weights(), saved.base.rounding_seed(0)
        tensors = _converted(conversion, shapes, lambda name: for_dtype(read, dtypes[name])(name, ()))
        # The Modelfile is written first and put in place last, so that a failure replaces neither file.
        with atomic_file(modelfile) as partial_modelfile, atomic_file(file) as partial:
            partial_modelfile.write_text(ollama, encoding="utf-8")
            with closing(writer):
                writer.write_header_to_file(partial)
                writer.write_kv_data_to_file()
                writer.write_ti_data_to_file()
            # gguf would write the tensors by numpy's `tofile`, which can hide a full disk.
            with partial.open("ab") as stream:
                writer.write_padding(stream, stream.tell())
                for _, name, tensor in progress(
                    tensors, total=len(kinds), desc="Exporting", unit=" tensors", leave=False
                ):
                    stream.writelines(part.tobytes() for part in _encoded(name, tensor, kinds[name], seed))
                    writer.write_padding(stream, stream.tell())
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror or error}.") from None
    command = shlex.join(["ollama", "create", re.sub(r"[^\w.-]+", "-", file.stem), "-f", str(modelfile)])
    hint = f" The Modelfile beside it now names this file. For Ollama: {command}" if "\nFROM " in ollama else ""
    log.info(f"Saved {file} ({gib(size)}).{hint}")


def _converted(
    conversion: Conversion, names: Iterable[str], read: Callable[[str], Tensor]
) -> Iterator[tuple[str, str, Tensor]]:
    """Yields the name of the source tensor ("" for a constant), the GGUF name and the values of each GGUF tensor."""
    yield from (("", name, tensor) for name, tensor in conversion.constants())
    for source in names:
        yield from ((source, name, tensor) for name, tensor in conversion.tensors(source, read(source).float()))


def _kind_of(name: str, tensor: Tensor, asked: Kind) -> Kind:
    if tensor.dim() < 2 or any(part in name for part in _KEPT_WIDE):
        return Kind.F32
    return Kind.F16 if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[asked][0] else asked


def _encoded(name: str, tensor: Tensor, kind: Kind, seed: int) -> Iterator[np.ndarray]:
    if kind == Kind.F16 and tensor.abs().max() > torch.finfo(torch.float16).max:
        raise UserError(f"{name} has values that are too large for f16. Export it as bf16.")
    rows = tensor.reshape(-1, tensor.shape[-1])
    is_stochastic = kind == Kind.Q8_0 and q8_0.needs_stochastic_rounding(rows)
    step = max(1, _ELEMENTS_AT_ONCE // rows.shape[1])
    for start in range(0, len(rows), step):
        part = rows[start : start + step].contiguous()
        if is_stochastic:
            yield q8_0.quantize_stochastically(part, seed, name, start)
        else:
            yield gguf.quantize(part.numpy(), kind)
