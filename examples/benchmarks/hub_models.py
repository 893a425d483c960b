"""Vision, speech, tagging, translation and reranking, by the command line. Results are scored without nnslim.

python examples/benchmarks/hub_models.py resnet|vit|dino|whisper DIRECTORY [OPTION ...]
python examples/benchmarks/hub_models.py tagger|translator CALIBRATION.txt TEST.txt [OPTION ...]
python examples/benchmarks/hub_models.py reranker PAIRS.csv [OPTION ...]

DIRECTORY holds calibrate/ and test/, each with a metadata.csv: ImageNet's `label` for images, `text` for WAV files.
The text files are prose. PAIRS.csv has the columns `sentence1`, `sentence2` and `score`. Further options go to `prune`.
"""

import csv
import math
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
import yaml
from PIL import Image
from scipy import signal, stats
from scipy.io import wavfile

RESULTS, CALIBRATION_COUNT, TEST_COUNT = Path("results"), 1000, 500  # sentences or pairs


def run_prune(name, output, *options):
    RESULTS.mkdir(exist_ok=True)
    start = time.monotonic()
    subprocess.run([sys.executable, "-m", "nnslim", "prune", name, *options, "-o", RESULTS / output], check=True)
    print(f"{time.monotonic() - start:.0f} s")
    return RESULTS / output


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def load_test_images(name, directory):
    rows = read_csv(f"{directory}/test/metadata.csv")
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    images = [Image.open(f"{directory}/test/{row['file_name']}").convert("RGB") for row in rows]
    return processor(images, return_tensors="pt")["pixel_values"].split(10), [int(row["label"]) for row in rows]


def format_accuracy(logits, labels):
    return f"accuracy {100 * np.mean(np.concatenate(logits).argmax(1) == labels):.1f}"


def benchmark_resnet(directory, *options, name="microsoft/resnet-50"):
    path = run_prune(name, "small.onnx", "--kind", "conv", "--pct", "0.1", "--data", f"{directory}/calibrate", *options)
    (batches, labels) = load_test_images(name, directory)
    session = onnxruntime.InferenceSession(path)
    print(format_accuracy([session.run(None, {"pixel_values": x.numpy()})[0] for x in batches], labels))


def benchmark_vit(directory, *options, name="google/vit-base-patch16-224"):
    path = run_prune(name, "vit", "--pct", "0.25", "--data", f"{directory}/calibrate", *options)
    batches, labels = load_test_images(name, directory)
    for model in map(transformers.AutoModelForImageClassification.from_pretrained, (name, path)):
        print(format_accuracy([model(x).logits for x in batches], labels))


def benchmark_dino(directory, *options, name="facebook/dinov2-small"):
    path = run_prune(name, "dino", "--pct", "0.25", "--data", f"{directory}/calibrate", *options)
    batches = load_test_images(name, directory)[0]
    models = map(transformers.AutoModel.from_pretrained, (name, path))
    vectors = [torch.cat([model(x).pooler_output for x in batches]) for model in models]
    print(f"cosine of pooler_output {torch.cosine_similarity(*vectors).mean():.3f}")


def count_word_errors(reference, hypothesis):
    reference, hypothesis = (re.findall(r"[\w']+", text.lower()) for text in (reference, hypothesis))
    distances = list(range(len(hypothesis) + 1))
    for count, word in enumerate(reference, 1):
        previous = distances
        distances = [count]
        for index, other in enumerate(hypothesis):
            distances.append(min(previous[index] + (word != other), previous[index + 1] + 1, distances[-1] + 1))
    return distances[-1], len(reference)


def benchmark_whisper(directory, *options, name="openai/whisper-tiny"):
    path = run_prune(name, "whisper", "--pct", "0.25", "--data", f"{directory}/calibrate", *options)
    rows = read_csv(f"{directory}/test/metadata.csv")
    processor = transformers.AutoProcessor.from_pretrained(name)
    clips = [wavfile.read(f"{directory}/test/{row['file_name']}") for row in rows]
    waveforms = [signal.resample_poly(samples / 2**15, 16_000, rate) for rate, samples in clips]
    features = processor(waveforms, sampling_rate=16_000, return_tensors="pt")
    for model in map(transformers.AutoModelForSpeechSeq2Seq.from_pretrained, (name, path)):
        hypothesis = processor.batch_decode(model.generate(**features, language="en"), skip_special_tokens=True)
        errors, words = np.sum(
            [count_word_errors(row["text"], text) for row, text in zip(rows, hypothesis, strict=True)], 0
        )
        print(f"word error rate {100 * errors / words:.1f}")


def sample_sentences(path, count, prefix=""):
    parts = re.split(r"(?<=\.) |\n", Path(path).read_text(encoding="utf-8"))
    usable = [prefix + text.strip() for text in parts if 8 <= len(text.split()) <= 30 and "<unk>" not in text]
    return np.random.default_rng(0).choice(usable, count, replace=False).tolist()


def prune_within_two_points(name, output, lines, options):
    RESULTS.mkdir(exist_ok=True)
    (data := RESULTS / f"{output}.txt").write_text("\n".join(lines), encoding="utf-8")
    return run_prune(name, output, "--max-loss", "2", "--data", data, *options)


def format_removed_units(models, pattern):
    units = [sum(x.numel() for key, x in model.named_parameters() if re.search(pattern, key)) for model in models]
    return f"{1 - units[1] / units[0]:.0%} of the feed-forward units removed"


def benchmark_tagger(calibration_path, test_path, *options, name="dslim/bert-base-NER"):
    """Print the entity-tag F1 against the original model's tags. The ONNX output allows a width per layer."""
    path = prune_within_two_points(
        name,
        "tagger.onnx",
        sample_sentences(calibration_path, CALIBRATION_COUNT),
        ["--layer", "*.intermediate.dense", *options],
    )
    original = transformers.AutoModelForTokenClassification.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    session = onnxruntime.InferenceSession(path)
    old = []
    new = []
    config = original.config
    for feed in (tokenizer(text, return_tensors="pt") for text in sample_sentences(test_path, TEST_COUNT)):
        old += original(**feed).logits[0, 1:-1].argmax(1).tolist()
        logits = session.run(
            None, {model_input.name: feed[model_input.name].numpy() for model_input in session.get_inputs()}
        )[0]
        new += logits[0, 1:-1].argmax(1).tolist()
    entities = np.array([old, new]) != config.label2id["O"]
    widths = yaml.safe_load(path.with_suffix(".yaml").read_text())["layer"].values()
    removed_fraction = sum(1 - width / config.intermediate_size for width in widths) / config.num_hidden_layers
    f1 = 200 * np.equal(old, new)[entities[0]].sum() / entities.sum()
    print(f"{removed_fraction:.0%} of the feed-forward units removed, F1 {f1:.2f}")


def benchmark_translator(
    calibration_path, test_path, *options, name="google-t5/t5-small", prefix="translate English to German: "
):
    """Print the perplexity of the original model's translations and the top-1 agreement on their tokens."""
    path = prune_within_two_points(
        name, "translator", sample_sentences(calibration_path, CALIBRATION_COUNT, prefix), options
    )
    models = [*map(transformers.AutoModelForSeq2SeqLM.from_pretrained, (name, path))]
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    texts = sorted(sample_sentences(test_path, TEST_COUNT, prefix), key=len)
    totals = np.zeros((2, 3))
    for start in range(0, TEST_COUNT, 25):
        feed = tokenizer(texts[start : start + 25], padding=True, return_tensors="pt")
        translations = models[0].generate(**feed, max_new_tokens=96)[:, 1:]
        token_mask = translations != tokenizer.pad_token_id
        for total, model in zip(totals, models, strict=True):
            result = model(**feed, labels=translations.masked_fill(~token_mask, -100))
            total += [
                result.loss * token_mask.sum(),
                (result.logits.argmax(2) == translations)[token_mask].sum(),
                token_mask.sum(),
            ]
    print(format_removed_units(models, r"\.wi\.weight"))
    for loss, agreed, count in totals:
        print(f"perplexity {math.exp(loss / count):.4f}, agreement {100 * agreed / count:.2f}")


def benchmark_reranker(pairs, *options, name="cross-encoder/ms-marco-MiniLM-L6-v2"):
    rows = np.random.default_rng(0).permutation(read_csv(pairs)).tolist()
    RESULTS.mkdir(exist_ok=True)
    with open(data := RESULTS / "pairs.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows[:CALIBRATION_COUNT])])
    path = run_prune(name, "reranker", "--max-loss", "2", "--data", data, "--target", "score", *options)
    models = [*map(transformers.AutoModelForSequenceClassification.from_pretrained, (name, path))]
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    rows = rows[CALIBRATION_COUNT : CALIBRATION_COUNT + TEST_COUNT]
    feeds = [tokenizer(row["sentence1"], row["sentence2"], return_tensors="pt") for row in rows]
    print(format_removed_units(models, "intermediate.dense.weight"))
    for model in models:
        scores = [model(**feed).logits.item() for feed in feeds]
        print(f"Spearman {100 * stats.spearmanr(scores, [float(row['score']) for row in rows]).statistic:.2f}")


if __name__ == "__main__":
    with torch.no_grad():
        benchmarks = {
            "resnet": benchmark_resnet,
            "vit": benchmark_vit,
            "dino": benchmark_dino,
            "whisper": benchmark_whisper,
            "tagger": benchmark_tagger,
            "translator": benchmark_translator,
            "reranker": benchmark_reranker,
        }
        benchmarks[sys.argv[1]](*sys.argv[2:])
