"""Text that a language model samples from itself. Distilling on it preserves what the user's text does not cover."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from nnslim.config.compute_budget import get_compute_budget
from nnslim.data.padding import INPUT_IDS, build_token_samples, get_fixed_length
from nnslim.data.samples import SampleSet
from nnslim.errors import NnslimError
from nnslim.formats.base import NextLogitsFunction
from nnslim.formats.inputs import get_fixed_batch_size
from nnslim.model import TracedModel
from nnslim.synthetic import text
from nnslim.training.dataset import Teacher, TrainingBatch
from nnslim.training.losses import BatchTargets
from nnslim.training.student import Student
from nnslim.utils import distributed

TEXT_LENGTH = 64
UNCACHED_TEXT_LENGTH = 24  # without a KV cache, generation takes quadratic time
TEXTS_PER_CHUNK = 32  # generated together, which amortizes reading the weights
MAX_TEXTS_PER_CHUNK = 256
SAMPLING_MACS_PER_LOGIT = 200  # sampling runs on one core of the host


def can_generate_text(model: TracedModel) -> bool:
    """Return whether tokens are all that the language `model` needs; one that also takes an image, say, cannot."""
    specs = [spec for spec in model.specs if spec.name in model.example.inputs]
    try:
        samples = build_token_samples({INPUT_IDS: np.zeros((1, 2), np.int64)}, specs)
    except NnslimError:
        return False
    return INPUT_IDS in samples.inputs and samples.inputs.keys() == model.example.inputs.keys()


class TextGenerator:
    """An endless list of texts that `model` generates on demand. `seed` and its index determine each text."""

    def __init__(self, model: TracedModel, seed: int) -> None:
        self._model = model
        self._seed = seed
        self._specs = [spec for spec in model.specs if spec.name in model.example.inputs]
        self._chunks: dict[int, np.ndarray] = {}
        first_sample = model.example.take_first(1)
        self._vocabulary_size = model.original.predict_first_output(first_sample).shape[-1]
        self._output_names = model.handler.get_output_names(first_sample.build_feed(self._specs))
        has_native_function = model.handler.create_next_logits_function(model.device) is not None
        self._runtime = None if has_native_function else model.handler.create_runtime(model.device)
        uses_cache = has_native_function or text.has_kv_cache(self._specs, self._output_names)
        fixed_length = get_fixed_length(self._specs)
        example_length = model.example_feed[INPUT_IDS].shape[-1]
        max_length = model.handler.max_tokens or model.example.inputs[INPUT_IDS].shape[-1]
        self.text_length = fixed_length or min(TEXT_LENGTH if uses_cache else UNCACHED_TEXT_LENGTH, max_length)
        budget = get_compute_budget()
        chunk_size = int(np.clip(budget.scale_speed(TEXTS_PER_CHUNK), TEXTS_PER_CHUNK, MAX_TEXTS_PER_CHUNK))
        self._chunk_size = get_fixed_batch_size(self._specs) or chunk_size
        pass_count = 1 if uses_cache else fixed_length or self.text_length / 2
        sampling_macs = budget.scale_speed(SAMPLING_MACS_PER_LOGIT * self._vocabulary_size)
        # The cost of generating a text, in forward passes over it.
        self.relative_cost = pass_count + sampling_macs * example_length / model.macs_per_sample

    def get_samples(self, indices: Iterable[int]) -> SampleSet:
        """Return the texts at `indices`."""
        locations = (divmod(index, self._chunk_size) for index in indices)
        tokens = np.stack([self._get_chunk(chunk_index)[offset] for chunk_index, offset in locations])
        return build_token_samples({INPUT_IDS: tokens}, self._specs)

    def _get_chunk(self, index: int) -> np.ndarray:
        if index not in self._chunks:
            self._chunks[index] = text.generate_tokens(
                self._create_next_logits_function(),
                self._vocabulary_size,
                count=self._chunk_size,
                length=self.text_length,
                seed=int(np.random.SeedSequence([self._seed, index]).generate_state(1)[0]),
            )
        return self._chunks[index]

    def _create_next_logits_function(self) -> NextLogitsFunction:
        model = self._model
        if self._runtime:
            return text.create_next_logits_function(
                self._runtime, self._specs, self._output_names, model.output_names[0]
            )
        function = model.handler.create_next_logits_function(model.device)
        assert function
        return function


class GeneratedTextDataset:
    """Generated text to alternate with the real `samples`, where the teacher runs at every step anyway."""

    def __init__(self, samples: SampleSet, teacher: Teacher, seed: int) -> None:
        self.samples = samples
        self.teacher = teacher
        self._generator = TextGenerator(teacher.model, seed)

    def iter_batches(self, student: Student, batch_size: int, rng: np.random.Generator) -> Iterator[TrainingBatch]:
        """Yield batches of `batch_size` texts. Texts repeat, so that generation costs less than the teacher's pass."""
        for step in itertools.count():
            text_count = batch_size + int(step * batch_size / (1 + self._generator.relative_cost))
            indices = rng.choice(text_count, batch_size, replace=False).tolist()
            samples = self._generator.get_samples(distributed.shard_items(indices))
            inputs = student.prepare_inputs(samples)
            soft_targets = self.teacher.compute_batch_targets(inputs, len(samples))
            yield inputs, len(samples), BatchTargets(soft_targets, None, None)
