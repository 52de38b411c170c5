"""Jobs with images, from files as people store them to shards, on a tiny SmolVLM."""

import base64
import os
import struct
import sys
import zlib
from pathlib import Path

import datasets
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from transformers.image_utils import load_image

import batchgen
import tiny
import tiny_vision
from api_helpers import command, jsonl
from batchgen.core.errors import Refused
from batchgen.engine import stream
from batchgen.model.vision.decoding import ImageFile
from batchgen.outputs.reader import Output
from tiny_vision import chat, encoded, picture

A, B = picture(1), picture(2)
QUESTION = "What is this?"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_vision.Tiny("smolvlm", tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="module")
def seeing(model):
    with batchgen.Generator(model.folder, device="cpu") as generator:
        yield generator


@pytest.fixture(scope="module")
def wanted(model):
    """The log-probability that transformers gives its answer to the question, after some images."""

    def logprob(*images):
        given = model.inputs(chat(*images, QUESTION))
        return pytest.approx(
            tiny_vision.generate(model.model, given, model.tokenizer.eos_token_id, 3)[1][0], abs=1e-4
        )

    return {"": logprob(), "A": logprob(A), "B": logprob(B), "AB": logprob(A, B)}


@pytest.fixture
def run(model):
    def run(inputs, **options):
        options = {"model": model.folder, "max_tokens": 3, "output": "out", "device": "cpu"} | options
        return pa.concat_tables(Output.read(batchgen.run(inputs, **options).output).in_order()).to_pylist()

    return run


def logprobs(rows):
    return [row["error"] or row["completions"][0]["logprob"] for row in rows]


def b64(image):
    return base64.b64encode(encoded(image)).decode()


def save(path, image):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(image if isinstance(image, bytes) else encoded(image))
    return str(path)


def test_paths_urls_and_lists_in_a_column(run, wanted):
    save("data/pictures/a.png", A), save("pictures/a.png", B)  # only the one beside the input counts
    other = os.path.abspath(save("b b.png", B))
    values = [
        "pictures/a.png",
        other,
        Path(other).as_uri(),
        f"data:image/png;base64,{b64(A)}",
        b64(B),
        None,
        [],
    ]
    values.append(["pictures/a.png", other])
    rows = run(
        jsonl([{"picture": each} for each in values], "data/in.jsonl"), image="picture", template=QUESTION
    )
    assert logprobs(rows) == [wanted[each] for each in ("A", "B", "B", "A", "B", "", "", "AB")]
    assert Output.read(Path("out")).manifest.stats["images_encoded"] == 2


def test_bytes_and_the_image_feature_of_datasets(run, wanted, model):
    features = datasets.Features({"image": datasets.Image(), "second": datasets.Value("binary")})
    columns = {"image": [A, save("b.png", B), A], "second": [None, None, encoded(B)]}
    dataset, expected = (
        datasets.Dataset.from_dict(columns, features),
        [wanted[each] for each in ("A", "B", "AB")],
    )
    options = {"image": ["image", "second"], "template": QUESTION, "max_tokens": 3, "device": "cpu"}
    pq.write_table(dataset.data.table, "in.parquet")
    assert logprobs(run("in.parquet", **options)) == expected
    generated = batchgen.generate_dataset(dataset, model.folder, **options)
    assert logprobs(generated) == expected
    assert generated[0]["image"].tobytes() == A.tobytes()
    step = batchgen.MapStep(model.folder, **options)
    assert logprobs(dataset.map(step, batched=True)) == expected
    assert logprobs(dataset.to_iterable_dataset().map(step, batched=True)) == expected  # It gives PIL images.
    step.close()


@pytest.mark.parametrize("inputs", ["photos", "photos/**/*.[pP]*", "memory://photos/*.png"])
def test_image_files_are_rows(inputs, run, wanted):
    save("photos/_DSC1.PNG", A), save("photos/more/b.png", B), save("photos/.cache/a.png", A)
    Path("photos/notes.txt").write_text("holiday")
    fsspec.filesystem("memory").pipe({"photos/a.png": encoded(A), "photos/b.png": encoded(B)})
    rows = run(inputs, template=QUESTION)
    assert logprobs(rows) == [wanted["A"], wanted["B"]]
    if "://" not in inputs:
        assert [row["image"] for row in rows] == ["photos/_DSC1.PNG", "photos/more/b.png"]


def test_image_parts_of_every_form(run, wanted):
    save("a.png", A)
    url, text = f"data:image/png;base64,{b64(A)}", {"type": "text", "text": QUESTION}
    parts = [
        {"type": "image", "image": "a.png"},
        {"type": "image", "path": "a.png"},
        {"type": "image", "base64": b64(A)},
        {"type": "image_url", "image_url": {"url": url, "detail": "high"}},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": b64(A)}},
    ]
    rows = [{"messages": [{"role": "user", "content": [part, text]}]} for part in parts]
    rows.append(
        {
            "messages": [{"role": "user", "content": [{"type": "image"}] * 2 + [text]}],
            "images": ["a.png", b64(B)],
        }
    )
    assert logprobs(run(jsonl(rows), image="images")) == [wanted["A"]] * 5 + [wanted["AB"]]
    template = [
        {"role": "user", "content": [{"type": "image", "image": each} for each in ("a.png", "{it}")] + [text]}
    ]
    pq.write_table(pa.table({"it": [encoded(B)]}), "in.parquet")
    assert logprobs(run("in.parquet", template=template, output="template")) == [wanted["AB"]]


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


URL, TEXT = f"data:image/png;base64,{b64(A)}", {"type": "text", "text": QUESTION}
REQUESTS = {
    "chat": {
        "custom_id": "a",
        "url": "/v1/chat/completions",
        "body": {"messages": user({"type": "image_url", "image_url": {"url": URL}}, TEXT)},
    },
    "responses": {
        "custom_id": "a",
        "url": "/v1/responses",
        "body": {"input": user({"type": "input_image", "image_url": URL}, TEXT | {"type": "input_text"})},
    },
    "anthropic": {
        "custom_id": "a",
        "params": {"messages": user({"type": "image", "source": {"type": "base64", "data": b64(A)}}, TEXT)},
    },
    "bedrock": {
        "recordId": "a",
        "modelInput": {
            "messages": user({"image": {"format": "png", "source": {"bytes": b64(A)}}}, {"text": QUESTION})
        },
    },
    "gemini": {
        "key": "a",
        "request": {
            "contents": [
                {"parts": [{"inline_data": {"mime_type": "image/png", "data": b64(A)}}, {"text": QUESTION}]}
            ]
        },
    },
}


@pytest.mark.parametrize("provider", REQUESTS)
def test_batch_requests(provider, run, wanted, tiny_model):
    assert logprobs(run(jsonl([REQUESTS[provider]]))) == [wanted["A"]]
    with pytest.raises(Refused, match="takes only text"):
        run(jsonl([REQUESTS[provider]]), model=tiny_model, output="text")


def png_header(width, height):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT")


@pytest.mark.filterwarnings("error")
def test_a_bad_image_fails_only_its_row(seeing, wanted):
    os.mkfifo("pipe.png")
    cases = [
        ("missing.png", "bad_image", "missing.png does not exist"),
        (
            save("cut.jpg", encoded(picture(4, 99, 99), "JPEG")[:-900]),
            "bad_image",
            "cut.jpg is damaged or cut off",
        ),
        (encoded(A)[:-200], "bad_image", "image 1 of the row is damaged or cut off"),
        (encoded(A)[:20], "bad_image", "damaged or cut off"),
        (save("empty.png", b""), "bad_image", "empty.png is empty"),
        (b"<html>Not found</html>", "bad_image", "none of the formats"),
        (b"%PDF-1.7", "bad_image", "is a PDF"),
        ("pipe.png", "bad_image", "not a regular file"),
        ("a\0b", "bad_image", "cannot be read"),
        ("data:image/png;base64,@@", "bad_image", "not valid base64"),
        (7, "bad_image", "not a path"),
        (png_header(10_000, 10_000), "too_large", "10000 x 10000 pixels"),
        (png_header(60_000, 60_000), "too_large", "60000 x 60000 pixels"),
        ("https://images.invalid/a.png?key=secret", "unsupported", "never fetched"),
    ]
    bad = [user({"type": "image", "image": value}, TEXT) for value, *_ in cases]
    chats = [chat(A, QUESTION), *bad, chat(A, B, QUESTION)]
    first, *failed, last = seeing.generate(chats, max_tokens=3)
    assert [each.completions[0].logprob for each in (first, last)] == [wanted["A"], wanted["AB"]]
    for result, (_, code, cause) in zip(failed, cases, strict=True):
        assert result.error_code == code
        assert cause in result.error
        assert "secret" not in result.error


def turned(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(A, kind, exif=exif)


UNUSUAL = {
    **{f"turned {kind}": turned(kind) for kind in ("JPEG", "PNG", "WEBP", "TIFF")},
    "alpha": encoded(Image.merge("RGBA", [*A.split(), B.getchannel(0)])),
    "palette": encoded(A.convert("P"), "GIF", transparency=3),
    "grey": encoded(A.convert("L"), "JPEG"),
    "one bit": encoded(A.convert("1"), "TIFF"),
    "CMYK": encoded(A.convert("CMYK"), "JPEG"),
    "16 bits": encoded(Image.fromarray(np.asarray(A)[..., 0].astype(np.uint16) * 2)),
    "pages": encoded(A, "TIFF", save_all=True, append_images=[B]),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_pixels_equal_load_image(name):
    expected, notices = load_image(save("image", UNUSUAL[name])), []
    assert (expected.size == A.size) != name.startswith("turned")
    for source in (UNUSUAL[name], Path("image"), Image.open("image")):
        file = ImageFile.open(source, "it", notices.append)
        assert (file.width, file.height) == expected.size
        assert np.array_equal(file.decode(), expected)
    assert bool(notices) == (name in ("16 bits", "pages"))


def test_the_window_is_bounded_in_bytes_and_counts_an_image_once(seeing, monkeypatch):
    monkeypatch.setattr("batchgen.engine.stream.WINDOW_BYTES", 8 * 4 * 100 * 100)
    pages, read = [picture(seed, 100, 100) for seed in range(10, 50)], []

    def chats(images):
        for number, image in enumerate(images):
            read.append(number)
            yield chat(image, f"Question {number}?")

    for finished, _ in enumerate(seeing.stream(chats(pages[5:]), max_tokens=1)):
        assert len(read) <= finished + 2 * 9  # a window of results, and the next window
    before = seeing._engine.counters.images_encoded
    seeing.generate(chats(pages[:5] * 10), max_tokens=1)
    assert seeing._engine.counters.images_encoded - before == 5


def test_a_typed_placeholder_stays_text(seeing, model):
    plain, typed = seeing.generate([chat(A, "a b"), chat(A, "a <image> b")], max_tokens=1)
    as_text = model.tokenizer(["a b", "a <image> b"], split_special_tokens=True)["input_ids"]
    assert typed.prompt_tokens - plain.prompt_tokens == len(as_text[1]) - len(as_text[0]) > 3


def test_turns_labels_and_truncation(run, model, seeing):
    save("a.png", A)
    [row] = run(jsonl([{"image": "a.png", "turns": ["One?", "Two?"]}]), image="image", turns="turns")
    first, second = row["completions"]
    history = [*chat(A, "One?"), {"role": "assistant", "content": first["text"]}, *chat("Two?")]
    assert tiny_vision.generate(model.model, model.inputs(history), model.tokenizer.eos_token_id, 3)[0] == [
        second["token_ids"]
    ]
    a, b = seeing.generate([chat(A, QUESTION), chat(B, QUESTION)], choice=["x", "y"])
    given = model.inputs(chat(A, QUESTION))
    logits = model.model(**given).logits[0, -1, model.tokenizer.convert_tokens_to_ids(["x", "y"])]
    assert [each.probability for each in a.choices] == pytest.approx(logits.softmax(0).tolist(), abs=1e-4)
    assert a.choices != b.choices
    [cut, many] = seeing.generate(
        [chat(A, "word " * 999), chat(*[A] * 40, "?")], truncate="right", max_tokens=2
    )
    assert cut.error is None
    assert "the images alone" in many.error


@pytest.mark.parametrize("inputs", ["data/in.jsonl", "data/photos"])
def test_changed_images_make_a_changed_job(inputs, run, wanted):
    for name in "abc":
        save(f"data/photos/{name}.bmp", encoded(A, "BMP"))
    jsonl([{"image": f"photos/{name}.bmp"} for name in "abc"], "data/in.jsonl")
    options = {"template": QUESTION, "image": "image"}
    run(inputs, limit=1, **options)
    os.rename("data", "moved")
    inputs = inputs.replace("data", "moved")
    save("moved/photos/a.bmp", encoded(A, "BMP"))  # written again, with the same contents
    save("moved/photos/b.bmp", encoded(B, "BMP"))  # no row of the job has used it yet
    assert logprobs(run(inputs, **options)) == [wanted[each] for each in "ABA"]
    save("moved/photos/c.bmp", encoded(B, "BMP"))
    with pytest.raises(Refused, match="image files have changed"):
        run(inputs, **options)


def test_a_text_job_has_no_part_in_any_of_this(run, monkeypatch):
    for name in ("model", "tower", "processor", "decoding"):
        monkeypatch.setitem(sys.modules, f"batchgen.model.vision.{name}", None)  # so importing it fails
    [row] = run(jsonl([{"messages": [{"role": "system", "content": "Be brief."}, *user(TEXT)]}]))
    assert row["error"] is None


@pytest.mark.slow
def test_ranks_and_a_full_cache_change_nothing(run, model):
    for number in range(6):
        save(f"photos/{number}.png", picture(number))
    options = {"template": QUESTION, "n": 3, "beam": 3, "max_tokens": 40, "block_size": 4}
    plain = run("photos", **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("batchgen.schedule.forecast.CAUTION", -1000)
        split = run("photos", **options, output="split", tensor_parallel=2, kv_cache="40KiB")
    assert Output.read(Path("split")).manifest.stats["preemptions"] > 0
    assert logprobs(split) == pytest.approx(logprobs(plain), abs=1e-3)


def test_what_cannot_work_is_refused_before_loading(run, tiny_model, loads):
    save("photos/a.png", A), jsonl([{"n": 1}], "photos/n.jsonl")
    unsupported, gemma = (tiny.save(each, Path(each)) for each in ("mistral3", "gemma3-multimodal"))
    pq.write_table(pa.table({"image": [encoded(A)], "n": [1]}), "in.parquet")
    for inputs, options, cause in [
        ("photos", {"template": QUESTION, "model": tiny_model}, "takes only text"),
        ("photos", {"template": QUESTION, "model": unsupported}, "not supported for mistral3"),
        ("photos", {"template": QUESTION, "model": gemma, "model_impl": "transformers"}, "on text only"),
        ("photos", {"template": QUESTION, "chat": False}, "need a chat template"),
        ("photos/*.png", {}, "pass --template"),
        ("photos/*", {"template": QUESTION}, "name only one kind"),
        ("in.parquet", {"image": "n", "template": QUESTION}, "'n' is int64"),
        ("in.parquet", {"image": "image", "template": "{image} What?"}, "leave {image} out"),
    ]:
        with pytest.raises(Refused, match=cause):
            run(inputs, **options)
    assert not loads


def test_plan_and_show(model, capsys):
    pq.write_table(pa.table({"image": [encoded(A), b"junk"]}), "in.parquet")
    arguments = (
        "in.parquet",
        "--image",
        "image",
        "--template",
        QUESTION,
        "--model",
        model.folder,
        "--max-tokens",
        2,
    )
    assert command("plan", *arguments) == 0
    planned = capsys.readouterr().out
    assert "<global-img><image>[x4]" in planned
    assert "1 with bad_image" in planned
    command("run", *arguments, "-o", "out")
    capsys.readouterr()
    assert command("show", "out") == 0
    shown = capsys.readouterr().out
    assert "none of the formats" in shown
    assert "IHDR" not in shown


@pytest.mark.parametrize("in_chat", [False, True])
def test_an_update_sees_an_image_that_changed_under_its_name(in_chat, run, wanted):
    def row(name):
        parts = [{"type": "image", "image": name}, {"type": "text", "text": QUESTION}]
        return (
            {"messages": [{"role": "user", "content": parts}]}
            if in_chat
            else {"prompt": QUESTION, "file": name}
        )

    options = {"image": None if in_chat else "file", "update": True}
    for name in ("1.png", "2.png", "3.png"):
        A.save(name)
    source = jsonl([row("1.png"), row("2.png"), row("3.png")])
    run(source, max_tokens=2, **options)
    assert Output.read("out").shard_index.stats()["output_tokens_computed"] == 2  # The rows are equal.
    B.save("2.png")
    rows = run(source, **options)
    assert [each["completions"][0]["logprob"] for each in rows] == [wanted["A"], wanted["B"], wanted["A"]]
    assert Output.read("out").shard_index.stats()["output_tokens_computed"] == 1 + 3
    A.save("2.png")
    assert run(source, **options)[1]["completions"][0]["logprob"] == wanted["A"]


def test_rows_with_keys_give_their_images_back_to_the_window(run, monkeypatch):
    windows, start = [], stream.HeldBytes.__init__
    monkeypatch.setattr(
        stream.HeldBytes, "__init__", lambda *given: windows.append(given[0]) or start(*given)
    )
    pq.write_table(pa.table({"id": ["a", "b"], "image": [encoded(A), encoded(B)]}), "in.parquet")
    rows = run("in.parquet", image="image", template=QUESTION, key="id")
    assert [row["error"] for row in rows] == [None, None]
    assert [window._total for window in windows] == [0]
