"""Compare a text encoder with its original on other text than the data, to which it may have been overfitted."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from nnslim.config.options import DataOptions
from nnslim.data.dataset import load_dataset
from nnslim.data.padding import has_token_input
from nnslim.data.predictor import Predictor
from nnslim.data.samples import SampleSet
from nnslim.errors import NnslimError
from nnslim.evaluation.evaluator import Evaluator
from nnslim.evaluation.varied_sentences import VARIED_SENTENCES
from nnslim.formats.base import ModelHandler
from nnslim.model import TracedModel
from nnslim.tasks.embedding import EmbeddingTask, compute_neighbour_overlap
from nnslim.tasks.metrics import compute_cosine_similarities


@dataclass(frozen=True)
class EmbeddingAgreement:
    """How closely the embeddings of some texts match the original's."""

    texts: int
    cosine: float  # the mean cosine similarity to the original's embedding
    neighbour_overlap: float | None  # the fraction of each text's 10 nearest neighbours that stay the same


@dataclass(frozen=True)
class TextAgreement:
    """The agreement on a sample of the validation set, and on as many built-in sentences of varied subjects."""

    validation: EmbeddingAgreement
    other_text: EmbeddingAgreement


@dataclass(frozen=True, kw_only=True)
class OtherTextCheck:
    original: Predictor
    output_name: str
    validation_samples: SampleSet
    other_samples: SampleSet

    def measure_agreement(self, result: Predictor) -> TextAgreement:
        return TextAgreement(
            validation=self._compare_embeddings(result, self.validation_samples),
            other_text=self._compare_embeddings(result, self.other_samples),
        )

    def _compare_embeddings(self, result: Predictor, samples: SampleSet) -> EmbeddingAgreement:
        expected, actual = (self._compute_embeddings(predictor, samples) for predictor in (self.original, result))
        return EmbeddingAgreement(
            texts=len(samples),
            cosine=float(compute_cosine_similarities(actual, expected).mean()),
            neighbour_overlap=compute_neighbour_overlap(expected, actual),
        )

    def _compute_embeddings(self, predictor: Predictor, samples: SampleSet) -> np.ndarray:
        batches = predictor.select_outputs(self.output_name).predict_batches(samples)
        task = EmbeddingTask()
        return np.concatenate([task.extract_items(outputs[self.output_name], batch) for outputs, batch in batches])


def create_other_text_check(
    model: TracedModel, evaluator: Evaluator | None, *, original_handler: ModelHandler, options: DataOptions
) -> OtherTextCheck | None:
    """Return the check for a text embedding model; None for any other model, or if it has no tokenizer.

    `original_handler` is the model as the user gave it, which has the tokenizer and the prompt that an export lacks.
    """
    if not (evaluator and evaluator.samples and evaluator.outputs and has_token_input(model.specs)):
        return None
    if not isinstance(evaluator.outputs[0].task, EmbeddingTask):
        return None
    specs = [spec for spec in model.specs if spec.name in evaluator.samples.inputs]  # those that were traced
    with TemporaryDirectory(prefix="nnslim-") as directory:
        path = Path(directory, "sentences.txt")
        path.write_text("\n".join(VARIED_SENTENCES), encoding="utf-8")
        try:
            sentence_options = DataOptions(val=path, tokenizer=options.tokenizer)
            other_samples = load_dataset(original_handler, specs, sentence_options, will_split=False).val
        except NnslimError:  # the data was given as token ids
            return None
    assert other_samples is not None
    return OtherTextCheck(
        original=model.original,
        output_name=evaluator.outputs[0].name,
        validation_samples=evaluator.samples.draw_subset(len(other_samples)),
        other_samples=other_samples,
    )
