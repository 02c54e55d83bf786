"""Builds, shards and loads a job's models, and moves their batches to the devices."""

from collections.abc import Iterator

from torchtune_neuron.backends import Backend
from torchtune_neuron.checkpoint.adapted_weights import AdaptedWeights
from torchtune_neuron.checkpoint.adapter import StoredAdapter
from torchtune_neuron.checkpoint.reading import Read
from torchtune_neuron.checkpoint.sidecars import SidecarFiles
from torchtune_neuron.checkpoint.weight_map import WeightMap
from torchtune_neuron.config.schema import vision_of
from torchtune_neuron.engine.assembly import assemble, compile_and_recompute
from torchtune_neuron.engine.frozen_tower import keep_frozen_outputs
from torchtune_neuron.engine.tensor_cache import TensorCache
from torchtune_neuron.engine.trained_tokens import find_untrained, with_trained_tokens
from torchtune_neuron.forest import Forest
from torchtune_neuron.forest.packing import PackedBatch
from torchtune_neuron.job.job import Job
from torchtune_neuron.job.precision import PRECISIONS
from torchtune_neuron.modules import TransformerDecoder
from torchtune_neuron.modules.qat import apply_rounding
from torchtune_neuron.parallel.forests import forest_on_device
from torchtune_neuron.parallel.strategies import placement_for
from torchtune_neuron.planning.plan import Plan
from torchtune_neuron.utils.console import progress
from torchtune_neuron.utils.errors import UserError
from torchtune_neuron.utils.files import cache_dir
from torchtune_neuron.utils.host_group import HostGroup


class Runtime:
    """Every process must make the same calls, in the same order."""

    def __init__(self, job: Job, plan: Plan, backend: Backend, group: HostGroup) -> None:
        self.job, self.plan, self.backend, self.group = job, plan, backend, group
        self.config = plan.render(job.config)
        self.placement = placement_for(plan.strategy, backend, plan.mesh, self.config)
        self.sidecars = SidecarFiles(job.base, job.chat_format, list(job.end_tokens), job.prompting)
        self.lora_spec = job.lora_spec  # `build_model` adds the trained tokens, which depend on the base's weights
        budget = round(vision_of(job.config).cache_gib * 2**30)
        self.tower_cache = TensorCache(cache_dir() / "towers", budget) if budget else None

    def build_model(self, resumed: StoredAdapter | None = None) -> TransformerDecoder:
        """Builds the trained model on the meta device."""
        job = self.job
        with self.group.main_first():
            if job.first_adapter:
                job.first_adapter.require_base(job.base)
            if job.lora_spec:
                self.lora_spec = with_trained_tokens(job, job.lora_spec, resumed)
            else:
                find_untrained(job)
        return self.assembled()

    def assembled(self) -> TransformerDecoder:
        """Returns another model like the one that `build_model` returned."""
        model = assemble(self.job.base, self.config, self.plan, self.lora_spec, self.job.selection)
        if self.job.rounding:
            apply_rounding(model, self.job.rounding)
        return model

    def place(self, model: TransformerDecoder) -> None:
        """Shards a model as planned, and allocates its parameters on the devices."""
        self.placement.arrange(model)
        WeightMap(model)  # refuses a model that could not be saved
        self.placement.place(model)
        compile_and_recompute(model, self.config, self.plan, self.backend, fp8=self.job.fp8)

    def load(self, model: TransformerDecoder, read: Read) -> None:
        """Loads weights into a model that is on its devices. Each process reads only its own shards."""
        weights, held = WeightMap(model), list(self.placement.held(model))
        for name, shard in progress(held, desc="Loading weights", unit=" tensors", leave=False, delay=2):
            weights.load(name, shard, read)
        if self.tower_cache:
            keep_frozen_outputs(model, self.tower_cache)
        self.backend.flush()
        self.group.barrier()  # otherwise a slow reader keeps the others waiting in a collective that can time out

    def starting_weights(self) -> Read:
        job = self.job
        if self.lora_spec:
            return self.adapted_weights(job.first_adapter).read
        return job.base.read

    def adapted_weights(self, adapter: StoredAdapter | None) -> AdaptedWeights:
        """Returns the weights of the base with a stored adapter, or with a new one."""
        assert self.lora_spec is not None
        device = self.backend.encoding_device
        return AdaptedWeights(self.job.base, self.lora_spec, adapter, self.job.config.seed, device=device)

    def load_frozen(self, role: str) -> TransformerDecoder:
        """Loads one of the method's frozen models, sharded in the same way as the trained model."""
        source = self.job.frozen_models[role]
        with self.group.main_first():
            _ = source.stored
        model = assemble(source, self.config, self.plan, frozen=True).eval()
        self.place(model)
        self.load(model, source.read)
        model.tie_weights()
        return model

    def forests(self, batch: PackedBatch) -> Iterator[Forest]:
        """Yields this process's passes. They are built lazily, so the host builds the next while the device works."""
        models = [source.architecture for source in (self.job.base, *self.job.frozen_models.values())]
        dtype, packer = PRECISIONS[self.config.dtype].computed, self.plan.packer
        self._check_images(batch)
        for first in range(0, len(batch.passes), packer.data_ranks):
            own = [packer.forest(batch.passes[first + rank], *batch.samples[:1]) for rank in self.placement.data_ranks]
            yield forest_on_device(own, self.placement, models, dtype, packer.most_runs)

    def _check_images(self, batch: PackedBatch) -> None:
        """Refuses an image that the model cannot see, and an image's tokens that a recipe passed on without it."""
        sequences = [sequence for sample in batch.samples for sequence in sample.sequences]
        if not self.job.base.architecture.vision:
            if any(sequence.images for sequence in sequences):
                raise UserError(
                    "A sample has an image, but the model was loaded without its vision tower, because no image was "
                    "expected. Set a key of the `vision` section, such as vision.train_tower=false."
                )
            return
        chat_format = self.job.chat_format
        token = chat_format.tokenizer.whole_tokens[chat_format.require_image_processor().feature_token]
        for sequence in sequences:
            # A model may sample the token and a user may type it, but an image is a run of them in the prompt.
            found = sequence.tokens[: next(iter(sequence.targets), 0)] == token
            if not sequence.images and (found[1:] & found[:-1]).any():
                raise UserError(
                    "This recipe builds sequences that have an image's tokens, but not the image. Give each "
                    "TokenSequence its `images`, as a new copy of the recipe does: tune cp RECIPE FILE."
                )
