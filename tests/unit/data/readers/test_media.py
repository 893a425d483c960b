"""Loading directories of images and of audio."""

import json
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.io import wavfile

from nnslim import NnslimError, prune
from nnslim.data.input_mapping import ColumnSelection
from nnslim.data.loading import load_samples
from nnslim.data.predictor import BatchingPolicy
from nnslim.data.preprocessing import read_wav
from nnslim.formats.inputs import InputSpec
from tests.helpers.builders import save_random_mlp

PIXELS = InputSpec("image", np.dtype(np.float32), ("batch", 3, 8, 8))
SAMPLES = InputSpec("input_values", np.dtype(np.float32), ("batch", "samples"))


def to_channels_first(image):
    return np.asarray(image, np.float32).transpose(2, 0, 1)


def save_images(*names, side=8):
    """Save one image for each of `names`, filled with its index in `names`."""
    for level, name in enumerate(names):
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (side, side), (level % 256,) * 3).save(Path("data", name))


def load_media(spec=PIXELS, preprocess=to_channels_first, data="data", **choice):
    return load_samples(data, [spec], ColumnSelection(**choice), preprocess=preprocess)


def get_pixel_values(samples):
    return samples.get_arrays()["image"][:, 0, 0, 0].tolist()


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["cat/a.png", "dog/b.PNG"], ["cat", "dog"]),
        (["10/a.png", "2/b.png"], [10, 2]),
        (["test/dog/a.png", "train/cat/b.png"], ["dog", "cat"]),
        (["cat/images/a.png", "dog/images/b.png"], ["cat", "dog"]),
    ],
)
def test_subdirectory_names_become_labels(names, labels):
    save_images(*names, ".thumbnails/c.png", "__MACOSX/d.png")
    Path("data/notes.txt").write_text("")
    samples = load_media()
    assert (get_pixel_values(samples), samples.labels.ravel().tolist(), samples.is_target_inferred) == (
        [0, 1],
        labels,
        True,
    )


def test_file_outside_class_directories_raises_unless_label_is_dropped():
    save_images("cat/a.png", "dog/b.png", "loose.png")
    with pytest.raises(NnslimError, match=r"loose\.png is not in a subdirectory.*--drop label"):
        load_media()
    assert load_media(drop=["label"]).target is None


@pytest.mark.parametrize("data", ["data", "data/metadata.csv"])
def test_metadata_csv_lists_files_and_labels(data):
    save_images("a.png", "more/b.png", "unlisted.png")
    Path("data/metadata.csv").write_text("file_name,author,label\nmore\\b.png,Al,7\na.png,Bo,3\n")
    samples = load_media(data=data)
    assert (get_pixel_values(samples), samples.labels.ravel().tolist()) == ([1, 0], [7, 3])
    assert load_media(data=data, target=["author"]).labels.ravel().tolist() == ["Al", "Bo"]


def test_missing_and_unreadable_files_are_named():
    save_images("a.png", "b.png")
    Path("data/b.png").write_bytes(Path("data/b.png").read_bytes()[:45])
    with pytest.raises(NnslimError, match=r"Cannot read data/b\.png as an image"):
        load_media().get_arrays()
    Path("data/metadata.csv").write_text("file_name\na.png\nc.png\n")
    with pytest.raises(NnslimError, match=r'row 3, column "file_name": "c\.png" is not a file in data'):
        load_media()


def test_images_require_preprocess():
    save_images("a.png", "b.png")
    with pytest.raises(NnslimError, match=r"--preprocess file\.py:fn"):
        load_media(preprocess=None)
    Path("prepare.py").write_text("import numpy\ndef fn(image):\n    return numpy.asarray(image).T[None] / 2")
    assert get_pixel_values(load_media(preprocess="prepare.py:fn")) == [0, 0.5]


def test_mismatched_image_shapes_are_reported():
    save_images("a.png")
    save_images("b.png", side=9)
    with pytest.raises(NnslimError, match=r"b\.png gives the shape \(3, 9, 9\)"):
        load_media(InputSpec("image", None, None)).get_arrays()


@pytest.mark.parametrize("shape", [(3, 4, 4), (4, 4, 3)])
def test_image_processor_resizes_and_normalizes(shape):
    pytest.importorskip("transformers")
    save_images("a.png", "b.png")
    Path("processor").mkdir()
    settings = {"image_processor_type": "ViTImageProcessor", "size": 4, "image_mean": [0, 0, 1], "image_std": [0.5] * 3}
    Path("processor/preprocessor_config.json").write_text(json.dumps(settings))
    images = load_media(InputSpec("image", PIXELS.dtype, ("batch", *shape)), "processor").get_arrays()["image"]
    assert images.shape == (2, *shape)
    np.testing.assert_allclose(np.moveaxis(images[1], shape.index(3), -1)[0, 0], [2 / 255, 2 / 255, 2 / 255 - 2], 1e-5)


def test_background_directory_is_a_class():
    save_images("__background__/a.png", "cat/b.png", "__MACOSX/cat/c.png", "__pycache__/d.png")
    assert load_media().labels.ravel().tolist() == ["__background__", "cat"]


@pytest.mark.parametrize("memory_bytes", [500, 1 << 20], ids=["disk", "memory"])
def test_each_image_is_preprocessed_once_on_the_calling_thread(monkeypatch, memory_bytes):
    monkeypatch.setattr("nnslim.data.sample_cache.MAX_MEMORY_BYTES", memory_bytes)
    save_images(*(f"{number:02}.png" for number in range(40)))
    threads = []
    samples = load_media(preprocess=lambda image: threads.append(threading.get_ident()) or to_channels_first(image))
    assert get_pixel_values(samples.select_indices(np.array([7, 3, 7]))) == [7, 3, 7]
    for batch_size in (1, 9):
        assert [value for batch in samples.iter_batches(batch_size) for value in get_pixel_values(batch)] == [
            *range(40)
        ]
    assert threads == [threading.get_ident()] * 40


def test_images_are_read_without_temporary_space(monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    save_images("a.png", "b.png", "c.png")
    samples = load_media()
    monkeypatch.setattr("tempfile.SpooledTemporaryFile.write", raise_disk_full)
    assert get_pixel_values(samples) == get_pixel_values(samples) == [0, 1, 2]


def test_peak_memory_is_independent_of_image_count(monkeypatch):
    monkeypatch.setattr("nnslim.data.sample_cache.MAX_MEMORY_BYTES", 1 << 16)

    def measure_peak_memory(count):
        save_images(*(f"{number}.png" for number in range(count)), side=128)
        tracemalloc.start()
        assert (
            sum(
                len(chunk.get_arrays()["image"]) for chunk in load_media(InputSpec("image", None, None)).iter_batches(8)
            )
            == count
        )
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert 1.2 * measure_peak_memory(24) > measure_peak_memory(240)


def test_pruning_holds_bounded_number_of_images(monkeypatch):
    monkeypatch.setattr("nnslim.pruning.calibration_samples.MAX_STREAMED_SAMPLES", 16)
    monkeypatch.setattr("nnslim.pruning.calibration_samples.MAX_STREAMED_BYTES", 0)
    held, feeds = [], BatchingPolicy.build_feeds
    monkeypatch.setattr(
        BatchingPolicy, "build_feeds", lambda self, samples: held.append(len(samples)) or feeds(self, samples)
    )
    save_images(*(f"{number}.png" for number in range(100)))
    prune(
        save_random_mlp(widths=(192, 8, 2)),
        pct=0.5,
        data="data",
        preprocess=lambda x: to_channels_first(x).ravel(),
        force=True,
    )
    assert max(held) == 16


def generate_tone(rate, seconds=0.1):
    return 0.5 * np.sin(2 * np.pi * 200 * np.arange(int(rate * seconds)) / rate)


@pytest.mark.parametrize(
    "stored",
    [
        lambda wave: wave.astype(np.float32),
        lambda wave: (wave * 2**15).astype(np.int16),
        lambda wave: (wave * 2**31).astype(np.int32),
        lambda wave: (wave * 128 + 128).round().astype(np.uint8),
        lambda wave: np.stack([wave * 1.5, wave / 2], axis=1).astype(np.float32),
    ],
)
def test_wav_encodings_give_same_samples(stored):
    wavfile.write("clip.wav", 22050, stored(generate_tone(22050)))
    np.testing.assert_allclose(read_wav(Path("clip.wav"), 16000)[0][20:-20], generate_tone(16000)[20:-20], atol=0.01)


def test_audio_processor_resamples_and_zero_pads():
    pytest.importorskip("transformers").Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained("processor")
    Path("data").mkdir()
    for name, seconds in (("a.wav", 0.1), ("b.wav", 0.2)):
        wavfile.write(f"data/{name}", 8000, generate_tone(8000, seconds).astype(np.float32))
    Path("data/metadata.csv").write_text("file_name,text\na.wav,it is a short one\nb.wav,it is a longer one\n")
    samples = load_media(SAMPLES, "processor")
    short, long = samples.get_arrays()["input_values"]
    np.testing.assert_allclose(long[40:-40], generate_tone(16000, 0.2)[40:-40], atol=0.01)
    assert short[:1600].any() and not short[1600:].any() and samples.target is None
    Path("data/a.wav").write_text("not audio")
    with pytest.raises(NnslimError, match=r"Cannot read data/a\.wav as WAV"):
        load_media(SAMPLES, "processor")
