"""One set of images, written in every layout, gives one tensor; and folders of one's own load safely."""

import io
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hypfsl.data.archives import read_pickle
from hypfsl.data.layouts import BENCHMARKS
from hypfsl.data.load import load_dataset
from hypfsl.data.sets import SPLITS, cache_folder


def sample(name):
    """Three images for each of two classes of each split, as rows (split, class, file name, pixels)."""
    benchmark, rng = BENCHMARKS[name], np.random.default_rng(0)
    size, rows = benchmark.resize.size, []
    for split in SPLITS:
        names = [label for label, home in benchmark.split_of.items() if home == split]
        for label in sorted(names, key=lambda label: label != "train")[:2]:  # CIFAR's vehicle must be among them
            for _ in range(3):
                shape = (size, size, benchmark.resize.channels)
                rows.append((split, label, f"{len(rows)}.png", rng.integers(0, 256, shape, np.uint8).squeeze()))
    return rows


def put(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(file)
    else:
        file.write_bytes(content.encode() if isinstance(content, str) else pickle.dumps(content, 2))


def by_split(rows):
    """For each split: its name, and its rows backwards as class names, file names and one array."""
    for split in SPLITS:
        _, labels, files, pixels = zip(*[row for row in rows[::-1] if row[0] == split], strict=True)
        yield split, labels, files, np.stack(pixels)


def numbers(labels, rows):
    return [sorted({row[1] for row in rows}).index(label) for label in labels]


def cifar_numbers(labels):
    return [sorted(BENCHMARKS["fc100"].split_of).index(label) for label in labels]


def folders(*patterns):
    def write(root, rows):
        for split, label, file, pixels in rows:
            half = "evaluation" if split == "test" else "background"
            for pattern in patterns:
                put(root / pattern.format(split=split, half=half) / label / file, pixels)

    return write


def lists(home, table, header, line, image):
    def write(root, rows):
        for split, labels, files, pixels in by_split(rows):
            fields = [{"label": label, "file": file} for label, file in zip(labels, files, strict=True)]
            put(root / home / table.format(split), "\r\n".join([header, *(line.format(**f) for f in fields)]))
            for field, one in zip(fields, pixels, strict=True):
                put(root / home / image.format(**field), one)

    return write


def archived(write, *archives):
    """Each archive is (its name, its format, the folder that it holds)."""

    def pack(root, rows):
        write(loose := root.parent / "loose", rows)
        for name, form, inside in archives:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            Path(shutil.make_archive(root / "made", form, loose, inside)).rename(root / name)

    return pack


def ren_mini(root, rows):
    for split, labels, _, pixels in by_split(rows):
        rows_of = {name.encode(): [i for i, label in enumerate(labels) if label == name] for name in labels}
        file = root / f"mini-imagenet-cache-{split.replace('val', 'validation')}.pkl"
        put(file, {b"image_data": pixels, b"class_dict": rows_of})


def metaoptnet_mini(root, rows):
    stem = root / "MiniImagenet/miniImageNet_category_split"
    for split, labels, _, pixels in by_split(rows):
        pack = {"data": pixels, "labels": numbers(labels, rows)}
        pack["catname2label"] = dict(zip(labels, pack["labels"], strict=True))
        put(Path(f"{stem}_{split.replace('train', 'train_phase_train')}.pickle"), pack)
        if split == "train":
            for decoy in ("val", "test"):
                put(Path(f"{stem}_train_phase_{decoy}.pickle"), pack | {"data": 255 - pixels})


def png(pixels):
    Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG")
    return np.frombuffer(stream.getvalue(), np.uint8)[:, None]


def ren_tiered(prefix="", item=png):
    def write(root, rows):
        names = sorted({row[1] for row in rows})
        # Two classes of different splits share a description, as ImageNet's two cranes do.
        text = {name: f"thing, {name}" for name in names} | {rows[0][1]: "crane", rows[-1][1]: "crane"}
        put(root / f"tiered-imagenet/{prefix}synsets.txt", "\n".join(names))
        put(root / f"tiered-imagenet/{prefix}class_names.txt", "\n".join(text.values()))
        for split, labels, _, pixels in by_split(rows):
            order = list(dict.fromkeys(labels))
            specific = np.array([order.index(label) for label in labels], np.int32)
            pack = {"label_specific": specific, "label_specific_str": [text[name] for name in order]}
            put(root / f"tiered-imagenet/{prefix}{split}_labels.pkl", pack)
            put(root / f"tiered-imagenet/{prefix}{split}_images_png.pkl", list(map(item, pixels)))

    return write


def metaoptnet_tiered(root, rows):
    for split, labels, _, pixels in by_split(rows):
        put(root / f"tieredImageNet/{split}_labels.pkl", {"labels": numbers(labels, rows)})
        np.savez_compressed(root / f"tieredImageNet/{split}_images.npz", images=pixels[..., ::-1])


def official_cub(root, rows):
    home = root / "CUB_200_2011"
    for _, label, file, pixels in rows:
        put(home / "images" / label / file, np.pad(pixels, ((9, 0), (5, 20), (0, 0))))
    put(home / "images.txt", "".join(f"{i} {row[1]}/{row[2]}\n" for i, row in enumerate(rows, 1)))
    # Each box overruns the bottom edge.
    put(home / "bounding_boxes.txt", "".join(f"{i} 5.0 9.0 84.0 86.0\n" for i, _ in enumerate(rows, 1)))


def official_cifar(root, rows):
    put(root / "cifar-100-python/meta", {"fine_label_names": sorted(BENCHMARKS["fc100"].split_of)})
    for name, half in {"train": rows[::2], "test": rows[1::2]}.items():
        data = np.stack([np.concatenate([row[3][..., c].ravel() for c in range(3)]) for row in half])
        put(root / "cifar-100-python" / name, {"data": data, "fine_labels": cifar_numbers(row[1] for row in half)})


def metaoptnet_cifar(pattern):
    def write(root, rows):
        for split, labels, _, pixels in by_split(rows):
            put(root / pattern.format(split), {"data": pixels, "labels": cifar_numbers(labels)})

    return write


def tadam(root, rows):
    for split, labels, _, pixels in by_split(rows):
        np.savez(root / f"few-shot-{split}.npz", features=pixels, targets=cifar_numbers(labels))


FEAT = "filename, label, concept_label", "{file},{label},6,12"
HALVES = [(f"omniglot-py/images_{half}.zip", "zip", f"images_{half}") for half in ("background", "evaluation")]
LAYOUTS = {
    "miniimagenet ravi": lists("mini-imagenet", "{}.csv", "filename,label", "{file},{label}", "images/{file}"),
    "miniimagenet easyfsl": lists(
        "mini_imagenet", "{}.csv", "class_name,image_name", "{label},{file}", "images/{label}/{file}"
    ),
    "miniimagenet split folders": folders("miniImageNet/{split}"),
    "miniimagenet class folders": folders("miniimagenet/data"),
    "miniimagenet ren": ren_mini,
    "miniimagenet ren archive": archived(ren_mini, ("mini-imagenet.tar.gz", "gztar", ".")),
    "miniimagenet metaoptnet": metaoptnet_mini,
    "tieredimagenet ren": ren_tiered(),
    "tieredimagenet mirror": ren_tiered("tiered-imagenet-"),
    "tieredimagenet paddle": ren_tiered(item=lambda pixels: pixels.transpose(2, 0, 1)),
    "tieredimagenet nameless npz": metaoptnet_tiered,
    "tieredimagenet folders": folders("tiered_imagenet/{split}"),
    "cub official": official_cub,
    "cub archive": archived(official_cub, ("CUB_200_2011.tgz", "gztar", "CUB_200_2011")),
    "cub feat": lists("cub", "split/{}.csv", *FEAT, "images/{file}"),
    "cub flat": lists("CUB", "split/{}.csv", *FEAT, "{file}"),
    "cub frn": folders("CUB_fewshot_cropped/{split}"),
    "cub_closerlook official": official_cub,
    "cifar_fs official": official_cifar,
    "cifar_fs archive": archived(official_cifar, ("cifar-100-python.tar.gz", "gztar", ".")),
    "cifar_fs bertinetto": folders("cifar100/data"),
    "cifar_fs deepemd": folders("cifar_fs/meta-{split}"),
    "cifar_fs two copies": folders("cifarfs/cifar100/data", "cifarfs/processed/{split}"),
    "cifar_fs metaoptnet": metaoptnet_cifar("CIFAR_FS/CIFAR_FS_{}.pickle"),
    "cifar_fs rfs": metaoptnet_cifar("CIFAR-FS/{}.pickle"),
    "fc100 official": official_cifar,
    "fc100 folders": folders("FC100/{split}"),
    "fc100 metaoptnet": metaoptnet_cifar("FC100_{}.pickle"),
    "fc100 tadam": tadam,
    "omniglot official": folders("omniglot/images_{half}"),
    "omniglot bare halves": folders("images_{half}"),
    "omniglot merged": folders("omniglot/data"),
    "omniglot archives": archived(folders("images_{half}"), *HALVES),
}


@pytest.fixture
def root(tmp_path, monkeypatch):
    """An empty data folder and cache, with every download switched off."""
    monkeypatch.setenv("HYPFSL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("hypfsl.data.load.download", lambda *_: pytest.fail("tried to download"))
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def assert_holds(data, rows, named=True):
    for split, labels, _, pixels in by_split(rows):
        found, names = data.splits[split], sorted(set(labels))
        assert found.classes == names or not named
        pairs = zip(found.labels.tolist(), found.images.numpy(), strict=True)
        expected = [(names.index(label), one.tobytes()) for label, one in zip(labels, pixels, strict=True)]
        assert sorted((label, one.tobytes()) for label, one in pairs) == sorted(expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_tensor(root, layout):
    name = layout.split()[0]
    rows = sample(name)
    LAYOUTS[layout](root, rows)
    data = load_dataset(name, root)
    assert_holds(data, rows, named="nameless" not in layout)
    folders(f"{BENCHMARKS[name].folder}/all")(other := root.parent / "other", rows)
    for split, plain in load_dataset(name, other).splits.items():
        assert plain.images.equal(data.splits[split].images) and plain.labels.equal(data.splits[split].labels)


def test_python_2_pickle(root):
    """Byte for byte what Python 2 writes, with its 8-bit strings, for {"data": np.array([1, 200], "u1")}."""
    (root / "a.pkl").write_bytes(
        b"\x80\x02}U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x02\x85"
        b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89U\x02\x01\xc8tbs."
    )
    assert read_pickle(root / "a.pkl")["data"].tolist() == [1, 200]


@pytest.mark.parametrize(
    ("content", "message"),
    [({"image_data": Path()}, "asks for pathlib"), ([np.array([None])], "type object"), ({"other": 1}, "are damaged")],
)
def test_unexpected_pickles_are_refused(root, content, message):
    put(root / "mini-imagenet-cache-train.pkl", content)
    with pytest.raises(ValueError, match=message):
        load_dataset("miniimagenet", root)


def test_data_root_may_be_the_benchmarks_own_folder(root):
    LAYOUTS["cub feat"](root, rows := sample("cub"))
    assert_holds(load_dataset("cub", root / "cub"), rows)


def test_cub_as_learn2learn_leaves_it(root):
    official_cub(root / "scratch", rows := sample("cub"))
    (root / "cubirds200").mkdir()
    next((root / "scratch").rglob("images.txt")).parent.rename(root / "cubirds200/CUB_200_2011")
    assert_holds(load_dataset("cub", root), rows)


def test_torchmetas_files_do_not_block_a_download(root, monkeypatch):
    def download(url, *_):
        raise OSError(f"could not download {url}")

    put(root / "cifar100/data.hdf5", "not for us")
    monkeypatch.setattr("hypfsl.data.load.download", download)
    with pytest.raises(FileNotFoundError, match="could not download"):
        load_dataset("cifar_fs", root)


def test_rival_split_gives_way_to_the_standard_one(root):
    rows, swap = sample("cub"), {"train": "test", "val": "val", "test": "train"}
    folders("cub/{split}")(root, [(swap[split], *rest) for split, *rest in rows])
    data = load_dataset("cub", root)
    assert_holds(data, rows)
    assert "put 4 classes in other splits" in data.notes[0]


def test_listed_names_may_recur_between_class_folders(root):
    rows = [
        (split, label, f"{i % 3}.png", pixels) for i, (split, label, _, pixels) in enumerate(sample("miniimagenet"))
    ]
    LAYOUTS["miniimagenet easyfsl"](root, rows)
    assert_holds(load_dataset("miniimagenet", root), rows)


def test_benchmark_is_picked_out_of_a_larger_collection_and_its_size_noted(root):
    for level, name in enumerate([*BENCHMARKS["miniimagenet"].split_of, "n00000000"]):
        put(root / "miniimagenet/train" / name / "a.png", np.full((9, 9), level, np.uint8))
    data = load_dataset("miniimagenet", root)
    assert [len(split.classes) for split in data.splits.values()] == [64, 16, 20]
    assert data.notes[-1] == "found 100 images where the benchmark has 60,000"


def test_uncropped_birds_are_noted(root):
    folders("cub/images")(root, [(*row[:3], np.resize(row[3], (333, 500, 3))) for row in sample("cub")])
    assert "do not look cropped" in load_dataset("cub", root).notes[-1]


def test_half_of_omniglot_is_refused(root):
    folders("omniglot/images_{half}")(root, [row for row in sample("omniglot") if row[0] != "test"])
    with pytest.raises(ValueError, match=r"incomplete.*images_evaluation\.zip"):
        load_dataset("omniglot", root)


def test_own_split_folders_keep_their_names_and_ignore_litter(root):
    odd = iter(["007", "train", "NA", "Mésange ", "=1+1", "鳥"])
    rows = sample("miniimagenet")
    rename = {label: next(odd) for label in dict.fromkeys(row[1] for row in rows)}
    folders("{split}")(root, rows := [(split, rename[label], *rest) for split, label, *rest in rows])
    (root / "val").rename(root / "Validation")
    for litter in ("train/.ipynb_checkpoints/a.png", "train/007/._0.png", "__MACOSX/train/a.png", "test/Thumbs.db"):
        put(root / litter, "not an image")
    data = load_dataset(root)
    assert_holds(data, rows)
    assert (data.name, data.notes) == ("data", [])


@pytest.fixture
def own(root):
    """Fifteen class folders, two of which are named like splits."""
    for level, name in enumerate(["train", "test", *"abcdefghijklm"]):
        put(root / name / "a.bmp", np.full((9, 9), level, np.uint8))
    return root


def test_own_folder_is_split_by_seed(own):
    first, second = ([s.classes for s in load_dataset(own, split_seed=seed).splits.values()] for seed in (0, 1))
    assert first != second and list(map(len, first)) == [5, 5, 5]
    assert {name for names in first for name in names} == {folder.name for folder in own.iterdir()}


def test_rewritten_file_is_noticed_even_with_its_old_size_and_time(own):
    before, stat = load_dataset(own), (own / "a/a.bmp").stat()
    put(own / "a/a.bmp", np.full((9, 9), 3, np.uint8))
    os.utime(own / "a/a.bmp", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = load_dataset(own)
    assert after.fingerprint != before.fingerprint and "more than one class" in after.notes[0]
    assert len(list(cache_folder().rglob("pixels.u8"))) == 1


def test_unreadable_file_stops_loading_and_leaves_nothing(own):
    put(own / "a/bad.jpg", "not an image")
    with pytest.raises(ValueError, match=r"bad\.jpg"):
        load_dataset(own)
    assert not list(cache_folder().rglob("pixels.u8"))


def test_class_in_two_splits_and_too_few_classes_are_refused(root):
    for split in SPLITS:
        put(root / split / "cat/a.png", np.zeros((9, 9), np.uint8))
    with pytest.raises(ValueError, match="'cat' is in two splits"):
        load_dataset(root)
    with pytest.raises(ValueError, match=r"has 1 class.*hypfsl predict"):
        load_dataset(root / "train")


def test_two_processes_share_one_cache(own):
    code = "import sys, hypfsl; print(hypfsl.load_dataset(sys.argv[1]).fingerprint)"
    runs = [subprocess.Popen([sys.executable, "-c", code, own], stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert {run.communicate()[0].strip() for run in runs} == {load_dataset(own).fingerprint}
