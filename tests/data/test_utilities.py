"""Keras's data utilities, against Keras where it runs without TensorFlow."""

import keras
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from kerastorch import data, utils

sides = st.sampled_from(["pre", "post"])


@pytest.mark.parametrize("labels", [[0, 3, 1], [[0], [2]], [[0, 1], [2, 0]], 2, np.array([1.0, 0.0])])
@pytest.mark.parametrize("classes", [None, 5])
def test_to_categorical_matches_keras(labels, classes):
    np.testing.assert_array_equal(
        utils.to_categorical(labels, classes), keras.utils.to_categorical(labels, classes), strict=True
    )


@pytest.mark.parametrize("labels", [[-1, 0], [0, 3], [0.5]])
def test_to_categorical_refuses_what_is_no_class(labels):
    with pytest.raises(ValueError, match="labels run|whole numbers"):
        utils.to_categorical(labels, 3)


@given(st.lists(st.lists(st.integers(0, 9), max_size=6), min_size=1), st.none() | st.integers(1, 7), sides, sides)
def test_pad_sequences_matches_keras(sequences, maxlen, padding, truncating):
    arguments = sequences, maxlen, "int32", padding, truncating, -1
    np.testing.assert_array_equal(utils.pad_sequences(*arguments), keras.utils.pad_sequences(*arguments), strict=True)


def test_pad_sequences_of_vectors_and_words():
    vectors = [np.ones((2, 3)), np.ones((1, 3))]
    np.testing.assert_array_equal(utils.pad_sequences(vectors), keras.utils.pad_sequences(vectors))
    assert utils.pad_sequences([["ab"], ["c", "de"]], dtype=str, value="").tolist() == [["", "ab"], ["c", "de"]]


@given(st.integers(1, 4), st.integers(1, 3), st.integers(1, 3), st.integers(0, 5), st.integers(20, 30), st.booleans())
def test_windows_and_targets_line_up(length, stride, rate, start, end, with_targets):
    series, targets = np.arange(60.0).reshape(30, 2), np.arange(100, 118)
    loader = utils.timeseries_dataset_from_array(
        series, targets if with_targets else None, length, stride, rate, 4, start_index=start, end_index=end
    )
    last = end - (length - 1) * rate
    starts = range(start, min(last, len(targets)) if with_targets else last, stride)
    for batches in (loader, data.open_stream(loader).batches()):
        x, y, _ = zip(*map(data.unpack_batch, batches), strict=True)
        assert torch.cat(x).tolist() == [series[i : i + length * rate : rate].tolist() for i in starts]
        assert not with_targets or torch.cat(y).tolist() == targets[starts].tolist()


@pytest.fixture
def pets(tmp_path):
    pixels = np.random.randint(0, 256, (12, 18, 3), dtype="uint8")
    for folder in ("dog/puppies", "cat", ".ipynb_checkpoints", "__MACOSX"):
        (tmp_path / folder).mkdir(parents=True)
    for name, mode in {"cat/a.PNG": "RGB", "cat/b.jpg": "L", "dog/c.png": "RGBA", "dog/puppies/d.Gif": "P"}.items():
        Image.fromarray(pixels).convert(mode).save(tmp_path / name)
    Image.fromarray(np.full((5, 5), 0x8000, "uint16")).save(tmp_path / "dog/e.png")
    for stray in ("README.txt", "cat/._a.PNG", "cat/Thumbs.db", "__MACOSX/f.png"):
        (tmp_path / stray).write_text("not an image")
    return tmp_path, pixels


def test_a_folder_as_people_keep_it(pets):
    loader = utils.image_dataset_from_directory(pets[0], image_size=(6, 8), shuffle=False, verbose=False)
    ((images, labels),) = loader
    assert loader.class_names == ["cat", "dog"]
    assert (images.shape, labels.tolist()) == ((5, 3, 6, 8), [0, 0, 1, 1, 1])
    assert torch.equal(images[0], images[2])
    assert images[3].round().unique().tolist() == [128]


@pytest.mark.parametrize("options", [{}, {"crop_to_aspect_ratio": True}, {"pad_to_aspect_ratio": True}])
def test_images_are_resized_as_in_keras(pets, options):
    dataset = utils.image_dataset_from_directory(
        pets[0], None, batch_size=None, image_size=5, data_format="channels_last", verbose=False, **options
    )
    expected = keras.ops.image.resize(pets[1].astype("float32"), (5, 5), **options)
    torch.testing.assert_close(dataset[0], expected, atol=1e-3, rtol=0)


def test_subsets_are_disjoint_and_label_modes_have_keras_shapes(pets):
    def load(**options):
        return utils.image_dataset_from_directory(pets[0], image_size=2, verbose=False, **options)

    training, validation = load(validation_split=0.4, subset="both", seed=3, label_mode="binary")
    assert (len(training.file_paths), len({*training.file_paths, *validation.file_paths})) == (3, 5)
    assert load(validation_split=0.4, subset="validation", seed=3).file_paths == validation.file_paths
    assert next(iter(validation))[1].tolist() == [[float("/dog/" in path)] for path in validation.file_paths]
    images, labels = next(iter(load(label_mode="categorical", color_mode="grayscale", class_names=["dog", "cat"])))
    assert (images.shape[1], labels.sum(0).tolist()) == (1, [3, 2])
    with pytest.raises(ValueError, match="needs a seed"):
        load(validation_split=0.4, subset="training")
    (pets[0] / "cat/broken.jpg").write_text("")
    with pytest.raises(ValueError, match="broken.jpg"):
        list(load())
