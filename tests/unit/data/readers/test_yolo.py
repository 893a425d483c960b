"""Detection data: label files, dataset YAML, and the map from images to input pixels."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from nnslim import NnslimError
from nnslim.data.input_mapping import ColumnSelection
from nnslim.data.loading import load_samples
from nnslim.data.readers.yolo import read_dataset_yaml
from nnslim.formats.inputs import InputSpec

METADATA = {"stride": "32", "names": "{0: 'person', 1: 'car', 2: 'dog'}", "imgsz": "[64, 96]"}
LABEL = "1 0.45 0.55 0.2 0.3\n"


def save_sample(name="set/images/a.png", size=(120, 80), label=LABEL):
    """Save a black image with a white rectangle where `LABEL` says, and `label` as its label file."""
    image = Image.new("RGB", size)
    image.paste("white", tuple(np.rint(np.tile(size, 2) * [0.35, 0.4, 0.55, 0.7]).astype(int)))
    label_path = Path(name.replace("images", "labels")).with_suffix(".txt")
    for path in (Path(name), label_path):
        path.parent.mkdir(parents=True, exist_ok=True)
    image.save(name)
    if label is not None:
        label_path.write_text(label)


def load_detections(data="set/images", preprocess=None, **metadata):
    handler = SimpleNamespace(metadata=METADATA | metadata, decoder_start_id=None, files=[])
    specs = [InputSpec("images", None, None)]
    return load_samples(data, specs, ColumnSelection(), handler=handler, preprocess=preprocess)


def assert_box_covers_rectangle(samples):
    pixels = samples.get_arrays()["images"][0].astype(float)
    gray = pixels.mean(axis=pixels.shape.index(3))
    rows, columns = np.nonzero(gray > gray.min() + 0.55 * np.ptp(gray))
    expected = [1, columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    np.testing.assert_allclose(samples.labels[0, 0], expected, atol=1)


def standardize_image(image):
    pixels = np.asarray(image.resize((50, 70)), np.float32)[..., ::-1]
    return (pixels - pixels.mean()) / pixels.std()


PREPROCESSORS = {
    "letterbox": None,
    "corner padding": lambda image: np.asarray(ImageOps.pad(image, (64, 64), color=(99,) * 3, centering=(0, 0))),
    "center crop": lambda image: np.asarray(ImageOps.fit(image, (64, 64))).transpose(2, 0, 1) / 255,
    "stretch and standardize": standardize_image,
}


@given(width=st.integers(4, 8), height=st.integers(4, 8), name=st.sampled_from(list(PREPROCESSORS)))
def test_boxes_are_in_input_pixels(width, height, name):
    save_sample(size=(20 * width, 20 * height))
    assert_box_covers_rectangle(load_detections(preprocess=PREPROCESSORS[name]))


def test_boxes_follow_an_image_processor():
    pytest.importorskip("transformers")
    save_sample()
    Path("processor").mkdir()
    settings = {"image_processor_type": "CLIPImageProcessor", "size": 72, "crop_size": 64}
    Path("processor/preprocessor_config.json").write_text(json.dumps(settings))
    assert_box_covers_rectangle(load_detections(preprocess="processor"))


def test_labels_are_unused_if_preprocessing_flips_the_image():
    save_sample()
    assert load_detections(preprocess=lambda image: np.asarray(ImageOps.mirror(image))).target is None


@pytest.mark.parametrize(
    ("metadata", "padding_columns"), [({}, [*range(16), *range(80, 96)]), ({"head": "RTDETRDecoder"}, [])]
)
def test_ultralytics_metadata_selects_the_resizing(metadata, padding_columns):
    save_sample(size=(40, 40))
    pixels = load_detections(**metadata).get_arrays()["images"]
    assert pixels.shape == (1, 3, 64, 96) and pixels.max() == 1
    assert np.flatnonzero(pixels[0, 0, 0] == np.float32(114) / 255).tolist() == padding_columns


@pytest.mark.parametrize("data", ["set", "set/images"])
def test_polygons_duplicates_and_missing_files_give_padded_rows(data):
    save_sample("set/images/a.png", (96, 64), "0 0.5 0.5 0.5 0.5\r\n\r\n0 0.5 0.5 0.5 0.5\r\n2 0 0 0.5 0.25 0.25 1")
    save_sample("set/images/b.png", label="")
    save_sample("set/images/c.png", label=None)
    samples = load_detections(data)
    padding = [[-1, 0, 0, 0, 0]] * 2
    assert samples.label_kind == "boxes"
    assert samples.labels.tolist() == [[[0, 24, 16, 72, 48], [2, 0, 0, 48, 64]], padding, padding]


@pytest.mark.parametrize("line", ["0 320 240 50 50", "0.5 0.5 0.5 0.1 0.1", "0 0.5 0.5", "car 0.5 0.5 0.1 0.1"])
def test_invalid_label_is_located(line):
    save_sample(label=LABEL + line)
    with pytest.raises(NnslimError, match=r"labels/a\.txt, line 2: .* is not a YOLO label"):
        load_detections()


def test_captions_are_not_box_labels():
    save_sample("set/a.png", label="a white rectangle on black")
    assert load_detections("set").target is None


@pytest.mark.parametrize(
    "splits",
    [
        "path: .\ntrain: images/train\nval: images/val",
        "train: ../images/train\nval: [../images/val]",
        "path: set\ntrain: images/train\nval: val.txt",
    ],
)
def test_dataset_yaml_gives_splits_and_class_names(splits):
    for name in ("train/a", "train/b", "val/c"):
        save_sample(f"set/images/{name}.png")
    Path("set/val.txt").write_text("./images/val/c.png\n")
    Path("set/data.yaml").write_text(f"{splits}\nnames: [car, dog]\ndownload: open('marker', 'w')")
    train, val = map(load_detections, read_dataset_yaml(Path("set/data.yaml")))
    assert (train.labels[:, 0, 0].tolist(), val.labels[:, 0, 0].tolist()) == ([2, 2], [2])
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    ("text", "message"), [("train: absent", "does not exist"), ("- 1", "not a YOLO dataset"), ("a: [", "as YAML")]
)
def test_invalid_dataset_yaml_raises(text, message):
    Path("data.yaml").write_text(text)
    with pytest.raises(NnslimError, match=message):
        read_dataset_yaml(Path("data.yaml"))
