"""A source is what a flag names: a file, a folder, a zip, a glob or a hub data set. Each stands for some files."""

import glob
import os
import re
import shutil
import zipfile
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from engine import files, log
from engine.errors import Doubt, UserError, require

HUB = "hf:"  # hf:NAME, hf:NAME:SPLIT or hf:NAME:CONFIG:SPLIT
_DATA = re.compile(r"(?i)\.(jsonl?|ndjson|[ct]sv|txt|trec|parquet|arrow|feather|xlsx?|ods)(\.(gz|bz2|xz|zst))?$")
_BACKUP = re.compile(r"(?i)(^|[/._ -])(bak|backup|old|orig|copy|tmp)[\d/._ -]|\(\d+\)|~\$|cache-\w+\.arrow")
_PLAIN_BACKUP = re.compile(r"(?i)(^|[/._ -])(bak|backups?)[\d_ -]*[./]|~\$|cache-\w+\.arrow")
_NAMED_BACKUP = re.compile(r"(?i)[_ -]backups?[\d_ -]*\.[^/]*$")
_PLAIN_COPY = re.compile(r"(?i)(^|[/._ -])(old|orig|copy|tmp)[\d_ -]*[./]")
_MARKS_OF_COPIES = {"bak", "backup", "old", "orig", "copy", "tmp"}
_NEVER_ROWS = re.compile(
    r"(?i)(^|/)(__MACOSX(/|$)|(readme|licen[cs]e)(\.md|\.txt)?$|(state|dataset_infos?|dataset_dict)\.json$)"
    r"|\.(png|jpe?g|webp|gif|bmp|tiff?)$"
)
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("dev", "val", "valid", "validation"), "dev"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_ALSO_SUBJECTS = {"testing", "evaluation", "validation"}
# Words that name no subject, and so leave train-00000-of-00002 or my_test_set a plain split.
_FILLERS = {"of", "part", "shard", "chunk", "split", "set", "data", "dataset", "file", "my", "full", "final"}


@dataclass(frozen=True)
class Listing:
    """The files to read, and the names of those beside them that are left out."""

    paths: list[str]
    left_out: list[str] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)


def _neighbours(missing: Path) -> str:
    """The files that may have been meant, such as a data set's other splits."""
    names = sorted(path.name for path in missing.parent.glob("*") if path.suffix == missing.suffix)
    return f"; its folder has {', '.join(names)}" if 0 < len(names) <= 5 else ""


def expand(source: str, split: str, datasets_folders: bool = False, accept: Collection[str] = ()) -> Listing:
    """The files of `source`. Where it has several splits, those for `split`: train, dev or score."""
    place = unpacked(location(source))
    options = source.split(":")[2:] if source.startswith(HUB) else []
    is_left_to_datasets = datasets_folders and _is_plain_folder(location(source))
    if is_left_to_datasets:
        log.warn_once(f"{source} is read by the datasets library, as when this run began, which may leave files out")
    if is_left_to_datasets or (source.startswith(HUB) and not os.path.exists(place)):
        return Listing(_from_hub(source, split, *options[::-1][:2]))
    if os.path.isdir(place):
        return _from_folder(Path(place), source, split, "loose-names" in accept, *options[-1:])
    if os.path.isfile(place):
        return Listing([place])
    if os.path.exists(place):
        raise UserError(f"{source} is a pipe or a device, and data is read more than once: save it to a file")
    matches = sorted(glob.glob(place, recursive=True))
    if not matches:
        raise UserError(f"{source}: No such file or directory{_neighbours(Path(place))}")
    if "**" in place:  # which has matched the folders' files too
        matches = [match for match in matches if not os.path.isdir(match)]
    folders = [match for match in matches if os.path.isdir(match)]
    listings = [expand(match, split, accept=accept) for match in matches if match not in folders]
    with_rows = [folder for folder in folders if any(map(_DATA.search, _files_in(Path(folder))))]
    return Listing(
        [path for listing in listings for path in listing.paths],
        [*folders, *(name for listing in listings for name in listing.left_out)],
        [*_left_out(with_rows, "add **/ to the glob"), *(doubt for listing in listings for doubt in listing.doubts)],
    )


def _left_out(names: list[str], remedy: str) -> list[Doubt]:
    return [Doubt("left-out", f"{', '.join(names[:10])} may hold rows, and is left out", remedy)] if names else []


def _is_plain_folder(path: str) -> bool:
    """Whether it is a folder that `save_to_disk` did not write."""
    return os.path.isdir(path) and not any(Path(path, name).exists() for name in ("state.json", "dataset_dict.json"))


def location(source: str) -> str:
    """The path or the hub's name, without a config or a split."""
    return source.split(":")[1] if source.startswith(HUB) else source


def stamp(name: str) -> str:
    """Changes whenever a file does, or the list of what a folder or a glob holds."""
    if os.path.isfile(name):
        return files.stamp(name)
    pattern = os.path.join(glob.escape(name), "**") if os.path.isdir(name) else name
    return files.digest(sorted(glob.glob(pattern, recursive=True)))


def unpacked(path: str) -> str:
    """For a zip, a folder in the cache with its content. Any other path is returned as it is."""
    if not (path.lower().endswith(".zip") and os.path.isfile(path) and zipfile.is_zipfile(path)):
        return path
    folder = files.cache_dir("unpacked") / files.digest(os.path.abspath(path), files.stamp(path))[:16]
    with files.lock(folder.with_suffix(".lock")):
        if not folder.exists():
            with files.replacing(folder, folder=True) as scratch:
                try:
                    shutil.unpack_archive(path, scratch, "zip")
                except (zipfile.BadZipFile, RuntimeError) as error:
                    raise UserError(f"{path} can't be unpacked: {error}") from None
    inside = [name for name in glob.glob("*", root_dir=folder) if not _NEVER_ROWS.search(name)]
    return str(folder / inside[0] if len(inside) == 1 else folder)


def is_data(name: str) -> bool:
    """Whether a file in a folder is taken for rows: it has such a suffix, and is no backup."""
    return bool(_DATA.search(name)) and not _BACKUP.search(name)


def split_of(name: str) -> str | None:
    """train, dev or test, where a word of the name says so."""
    words = re.findall("[a-z]+", name.lower())
    return next((_SPLITS[word] for word in reversed(words) if word in _SPLITS), None)


def _words(name: str) -> list[str]:
    """Those that may name a split or a subject: no suffix, number, hash or filler."""
    stem = re.sub("[0-9a-f]{8,}", "", _DATA.sub("", name).lower())
    return [word for word in re.findall(r"[^\W\d_]+", stem) if word not in _FILLERS]


def _plain_splits(names: list[str]) -> dict[str, str]:
    """The split of each name that plainly is one: test.csv, test/a.csv, or news_test.csv beside news_train.csv."""
    subjects = {name: tuple(word for word in _words(name) if word not in _SPLITS) for name in names}
    splits_of_subject: dict[tuple[str, ...], set[str | None]] = {}
    for name in names:
        splits_of_subject.setdefault(subjects[name], set()).add(split_of(name))
    found = {}
    for name in names:
        alone = [words[0] for words in map(_words, name.split("/")) if len(words) == 1 and words[0] in _SPLITS]
        if alone:
            found[name] = _SPLITS[alone[-1]]
        elif (split := split_of(name)) and len(splits_of_subject[subjects[name]]) > 1:
            found[name] = split
    return found


def splits_of(names: list[str], loosely: bool = False) -> dict[str, str | None]:
    """Each name's split. There are none unless some name plainly is one, or any word counts (`loosely`)."""
    plain = {} if loosely else _plain_splits(names)
    found = {name: plain.get(name) or split_of(name) if plain or loosely else None for name in names}
    if "train" not in found.values():  # data.csv is for training where test.csv lies beside it
        suffixes = {Path(name).suffix for name in names if found[name]}
        found |= {name: "train" for name in names if not found[name] and Path(name).suffix in suffixes}
    return found


def _is_a_topic(name: str, others: list[str]) -> bool:
    """Whether it stands among several subjects that share no word with it, as blood_test beside heart and lungs."""
    subjects = {frozenset(_words(Path(other).name)) for other in others}
    return len(subjects) > 1 and all(words and words.isdisjoint(_words(Path(name).name)) for words in subjects)


def doubt_splits(names: list[str]) -> list[Doubt]:
    """For names that may as well be subjects: testing.csv among other topics, or blood_test.csv beside train.csv."""
    found = splits_of(names)
    marked = [name for name in names if split_of(name)]
    if not any(found.values()):
        unmarked = [name for name in names if name not in marked]
        has_two_splits = len(set(map(split_of, marked))) > 1
        unclear = [name for name in marked if has_two_splits or (unmarked and not _is_a_topic(name, unmarked))]
    elif len({tuple(_words(Path(name).name)) for name in names if found[name] and name not in marked}) > 1:
        unclear = [name for name in marked if _ALSO_SUBJECTS.intersection(_words(name))]
    else:  # a name that starts with its split, as dev_matched.tsv does, is plain beside another split
        plain = _plain_splits(names)
        unclear = [name for name in marked if name not in plain and _words(Path(name).name)[0] not in _SPLITS]
    problem = f"can't tell whether {', '.join(unclear[:10])} {'are splits' if unclear[1:] else 'is a split'}"
    return [Doubt("loose-names", problem, "name what to read, one by one or with a glob")] if unclear else []


def of_split(names: list[str], split: str, named: str = "", loosely: bool = False) -> list[str]:
    """The names that belong to the split that the user has `named`, or else to the one that suits `split`."""
    if named:
        exact = [name for name in names if re.search(rf"(^|/){re.escape(named)}([-./]|$)", name)]
        return exact or [name for name in names if split_of(name) == _SPLITS.get(named, named)]
    found = splits_of(names, loosely)
    present = set(found.values()) - {None}
    if len(present) < 2:
        return names
    wanted = split
    if split == "score":
        wanted = "dev" if "dev" in present else "test"
    return [name for name in names if found[name] == wanted]


def _files_in(folder: Path) -> list[str]:
    everything = sorted(glob.glob("**", root_dir=folder, recursive=True))
    return [name for name in everything if not (folder / name).is_dir() and not _NEVER_ROWS.search(name)]


def _copies(names: list[str]) -> list[str]:
    """Names such as old/a.csv, data_old.csv, or "data (1).csv" beside data.csv, and unlike old_age.csv."""
    originals = {tuple(_words(name)) for name in names if not _BACKUP.search(name)}

    def has_original(name: str) -> bool:
        return tuple(word for word in _words(name) if word not in _MARKS_OF_COPIES) in originals

    return [name for name in names if _PLAIN_COPY.search(name) or (_BACKUP.search(name) and has_original(name))]


def _from_folder(folder: Path, source: str, split: str, loosely: bool, named: str = "") -> Listing:
    names = _files_in(folder)
    data = [name for name in names if _DATA.search(name) and not (_BACKUP if loosely else _PLAIN_BACKUP).search(name)]
    copies = _copies(data)
    data = [name for name in data if name not in copies]
    chosen = of_split(data, split, named, loosely)
    # A description beside several folders marks them as a data set's configs or splits, and not as its parts.
    is_described = (folder / "README.md").exists() or (folder / "dataset_dict.json").exists()
    if not chosen or (is_described and len(set(map(os.path.dirname, chosen))) > 1):
        held = ", ".join((data or names)[:10]) or "nothing"
        raise UserError(
            f"can't tell what to read in {source}, which holds {held}: "
            f"name a file or a folder of it, or a split as {HUB}{location(source)}:SPLIT"
        )
    # Notes and other copies of the data lie beside it: the kind of file that holds the most is the data.
    kinds = {name: "".join(_DATA.findall(name)[0][:2]).lower() for name in chosen}
    sizes = Counter[str]()
    found = splits_of(data, loosely)
    for name in [name for name in chosen if found[name] and split_of(name)] or chosen:
        sizes[kinds[name]] += (folder / name).stat().st_size
    kind = max(sizes, key=sizes.__getitem__)
    read = [name for name in chosen if kinds[name] == kind]

    stems = {_DATA.sub("", name) for name in read}
    unread = [name for name in data if kinds.get(name) != kind and _DATA.sub("", name) not in stems]
    doubtful = [name for name in unread if name in kinds or not (named or found[name])]
    backups = [name for name in names if _DATA.search(name) and _PLAIN_BACKUP.search(name)]
    # cloud_backup.csv is a subject, unless cloud.csv lies beside it.
    doubtful += [name for name in backups if _NAMED_BACKUP.search(name) and not _copies([name, *data])]
    doubts = _left_out(sorted(doubtful + copies), "name the files to read, one by one or with a glob")
    if not named and not loosely:
        doubts += doubt_splits(data)
    return Listing([str(folder / name) for name in read], [name for name in names if kinds.get(name) != kind], doubts)


def _from_hub(source: str, split: str, named: str = "", config: str | None = None) -> list[str]:
    """The Arrow files into which the `datasets` library has downloaded the split."""
    datasets = require("datasets", "datasets")
    try:
        splits = datasets.load_dataset(location(source), config)
    except ConnectionError as error:
        raise UserError(f"{source} is not in the cache, and the network can't reach the hub: {error}") from None
    except Exception as error:
        cause = " ".join(str(error).splitlines()[:2])
        form = f"{HUB}{location(source)}:CONFIG:SPLIT"
        raise UserError(f"{source} can't be loaded: {cause} (a config is named as {form})") from None
    chosen = of_split(list(splits), split, named, loosely=True)
    if len(splits) > 1 and not named:
        chosen = list(filter(split_of, chosen))
    if len(chosen) > 1:
        chosen = [name for name in chosen if name == named or (not named and name in _SPLITS)]
    if len(chosen) != 1:
        name = ":".join(filter(None, (location(source), config)))
        raise UserError(f"{source} has the splits {', '.join(splits)}: name one as {HUB}{name}:SPLIT")
    return [entry["filename"] for entry in splits[chosen[0]].cache_files]
