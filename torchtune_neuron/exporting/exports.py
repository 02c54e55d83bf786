"""`tune export`: writes a model in one of the formats, and reports what quantization changed."""

from pathlib import Path

from torchtune_neuron.exporting.drift import report_drift
from torchtune_neuron.exporting.gguf_file import export_gguf
from torchtune_neuron.exporting.gguf_reading import GGUFModel
from torchtune_neuron.exporting.w4a16 import export_w4a16
from torchtune_neuron.generation.loading import SavedModel
from torchtune_neuron.utils.errors import UserError


def export_model(
    saved: SavedModel, output: Path, kind: str, quantize: str | None, *, measures: bool, with_draft_head: bool
) -> None:
    if isinstance(saved, GGUFModel):
        raise UserError(f"{saved.files.name} is already an export. Name the run or the folder that it was made from.")
    if kind == "gguf":
        written = export_gguf(saved, output, quantize, with_draft_head=with_draft_head)
        if measures and written.startswith("q"):
            report_drift(saved, GGUFModel(output))
    elif kind == "w4a16":
        if quantize or output.suffix.lower() == ".gguf":
            raise UserError("w4a16 is written as a folder, with 4-bit weights. Remove quantize, and name a folder.")
        export_w4a16(saved, output)
        if measures and saved.base.architecture.head.writes_text:
            report_drift(saved, SavedModel(str(output)))
    else:
        raise UserError(f"format must be gguf or w4a16, not {kind!r}.")
