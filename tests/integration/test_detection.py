"""Detectors through `evaluate`, `quantize` and `prune`."""

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from torch import nn

import nnslim
from nnslim.errors import NnslimError
from tests.helpers.detectors import CellDetector, convert_image, decode_custom_outputs, draw_cell_images

LABELLED_DATA = {"data": "set/images", "preprocess": convert_image}


def export_detector(path, layout="v8", logit_shift=0.0):
    example = torch.tensor(draw_cell_images(1))
    torch.onnx.export(CellDetector(layout, logit_shift), (example,), path, input_names=["images"], dynamo=False)
    return path


def assert_same_detections(path, original_path):
    """Compare two files in the "v8" layout on unseen images."""
    sessions = [onnxruntime.InferenceSession(str(file)) for file in (path, original_path)]
    for image in draw_cell_images(5, seed=1):
        actual, expected = (session.run(None, {"images": image[None]})[0][0] for session in sessions)
        np.testing.assert_array_equal(actual[4:] > 0.25, expected[4:] > 0.25)
        np.testing.assert_allclose(actual[:4], expected[:4], atol=0.2)


@pytest.mark.parametrize("has_labels", [True, False])
def test_detector_that_finds_nothing_fails(has_labels):
    images = draw_cell_images(12, directory="set")
    data = LABELLED_DATA if has_labels else {"data": images}
    paths = [export_detector(f"{index}.onnx", logit_shift=shift) for index, shift in enumerate((0, 0, -7, -30))]
    evaluation = nnslim.evaluate(*paths, **data, require="loss<=50")
    assert [check.passed for check in evaluation.requirements] == [True, False, False]
    assert [result.score for result in evaluation.results] == pytest.approx([1, 1, 1, 0])
    assert [result.detection_counts for result in evaluation.results] == [(36, 36), (36, 36), (36, 0), (36, 0)]


def test_original_that_finds_nothing_is_refused():
    with pytest.raises(NnslimError, match="detects nothing"):
        nnslim.evaluate(export_detector("model.onnx", logit_shift=-7), data=draw_cell_images(8))


def test_box_labels_are_ignored_for_a_classifier():
    draw_cell_images(8, directory="set")
    model = nn.Sequential(nn.Conv2d(3, 4, 48), nn.Flatten(), nn.Softmax(1)).eval()
    assert nnslim.evaluate(model, **LABELLED_DATA, force=True).results[0].outputs[0].task == "classes"
    with pytest.raises(NnslimError, match="known detection layout"):
        nnslim.evaluate(model, **LABELLED_DATA, force=True, metric="map")


def test_postprocess_decodes_an_unknown_layout():
    draw_cell_images(8, directory="set")
    options = {**LABELLED_DATA, "force": True}
    (result,) = nnslim.evaluate(CellDetector("custom"), **options, postprocess=decode_custom_outputs).results
    assert (result.metric, result.score, len(result.outputs)) == ("map", pytest.approx(1), 1)
    with pytest.raises(NnslimError, match=r"Return \(boxes, scores, classes\)"):
        nnslim.evaluate(CellDetector("custom"), **options, postprocess=lambda outputs: outputs[0])


def test_keypoints_are_limited_too():
    damaged = CellDetector("pose")
    damaged.register_forward_hook(lambda module, inputs, output: torch.cat([output[:, :7], 0 * output[:, 7:]], 1))
    evaluation = nnslim.evaluate(CellDetector("pose"), damaged, data=draw_cell_images(8), require="loss<=1", force=True)
    assert evaluation.results[1].score == pytest.approx(1)
    assert not evaluation.passed


def test_quantized_and_pruned_detectors_keep_their_detections():
    draw_cell_images(24, directory="set")
    path = export_detector("model.onnx")
    assert_same_detections(nnslim.quantize(path, **LABELLED_DATA, output="int8.onnx").output, path)
    result = nnslim.prune(path, **LABELLED_DATA, max_loss=1, confidence=0.5)
    assert (result.score.metric, result.score.rows) == ("map", 12)
    assert_same_detections(result.output, path)


@pytest.mark.parametrize("layout", ["v8", "end_to_end", "softmax_queries", "custom"])
def test_pruned_detector_trains(layout):
    options = {"postprocess": decode_custom_outputs} if layout == "custom" else {}
    result = nnslim.prune(CellDetector(layout), data=draw_cell_images(20), pct=0.5, kind="conv", epochs=1, **options)
    assert result.module.stem.out_channels == 6
    assert result.score.metric == "map"
    assert result.score.after > 0.95


def test_hugging_face_detector_is_scored_and_pruned():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.YolosConfig(
        **sizes, image_size=[48, 48], num_detection_tokens=6, num_labels=2, initializer_range=0.5
    )
    model = transformers.YolosForObjectDetection(config).eval()
    model.save_pretrained("model")
    images = draw_cell_images(20)
    scores = model(torch.tensor(images)).logits.softmax(2)[..., :-1].amax(2)
    (score,) = nnslim.evaluate("model", data={"pixel_values": images}, force=True).results
    assert score.detection_counts[0] == (scores >= 0.25).sum() > 0
    result = nnslim.prune("model", data={"pixel_values": images}, pct=0.25, force=True)
    assert [(output.name, output.task) for output in result.outputs] == [("logits", "detection")]
    assert result.score.before == pytest.approx(1)
    assert transformers.YolosForObjectDetection.from_pretrained(result.output).config.intermediate_size == 24
