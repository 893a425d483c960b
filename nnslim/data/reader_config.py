"""The model properties and data options that all readers share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from nnslim.data.input_mapping import ColumnSelection
from nnslim.data.samples import SampleSet
from nnslim.formats.base import ModelHandler, Runtime
from nnslim.formats.inputs import DECODER_PREFIX, InputSpec, get_fixed_batch_size, to_feed


@dataclass(frozen=True)
class ReaderConfig:
    """The context of a reader. The tokenizer and the runtime are loaded on first use."""

    specs: Sequence[InputSpec]
    selection: ColumnSelection
    load_tokenizer: Callable[[], Any]
    handler: ModelHandler | None
    preprocess: object
    _output_names: list[str] = field(default_factory=list)  # filled by the first run

    @cached_property
    def tokenizer(self) -> Any:
        return self.load_tokenizer()

    @property
    def encoder_specs(self) -> list[InputSpec]:
        """All inputs except the decoder inputs of an encoder-decoder model."""
        return [spec for spec in self.specs if not (self.has_decoder and spec.name.startswith(DECODER_PREFIX))]

    @property
    def has_decoder(self) -> bool:
        return self.handler is not None and self.handler.decoder_start_id is not None

    @property
    def metadata(self) -> Mapping[str, str]:
        return self.handler.metadata if self.handler else {}

    @property
    def model_pad_id(self) -> int | None:
        pad_id = self.handler.pad_id if self.handler else None
        return pad_id if pad_id is not None and pad_id >= 0 else None

    @property
    def pad_id(self) -> int:
        """The model's padding id, else the tokenizer's: a classifier may use its id to find the last token."""
        return (self.tokenizer.pad_token_id or 0) if self.model_pad_id is None else self.model_pad_id

    @cached_property
    def _runtime(self) -> Runtime:
        assert self.handler
        return self.handler.create_runtime()

    def run_sample(self, samples: SampleSet, sample_count: int = 1) -> tuple[str, np.ndarray]:
        """Return the name and value of the first output for `sample_count` samples, without trimming their padding."""
        assert self.handler
        # A module that takes a dict declares its inputs only once the data is read.
        specs = self.specs if self.specs[0].name in samples.inputs else self.handler.inputs
        batch = samples.take_first(get_fixed_batch_size(specs) or sample_count)
        feed = to_feed(specs, batch.get_arrays())
        if not self._output_names:
            self._runtime(feed, [])  # reports an invalid feed as a `RunError`
            self._output_names.extend(self.handler.get_output_names(feed))
        return self._output_names[0], self._runtime(feed, self._output_names[:1])[0]
