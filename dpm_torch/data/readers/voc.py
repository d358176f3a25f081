"""A user's own boxes as PASCAL VOC's XML, as labelImg, CVAT and Roboflow save them."""

from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

from dpm_torch.data.readers.box_sets import Annotation, BoxSet
from dpm_torch.data.readers.settings import DatasetSettings
from dpm_torch.data.samples import MODEL_LABELLED, Dataset, Instance, read_box, read_each
from dpm_torch.errors import InputError, require


def read_voc(settings: DatasetSettings) -> Dataset:
    """XML files anywhere below the annotations' folder or the root, each named as its photo is.

    A photo without one is not used.
    """
    folder = settings.annotations_path
    require(folder is None or folder.is_dir(), f"dataset.annotations={folder} should be a folder of XML files")
    box_set = BoxSet(settings, folder)
    files = box_set.annotation_files

    def annotation(path: Path) -> Annotation | None:
        tree = parse_xml(path)
        if tree.tag.lower() != "annotation" and tree.find("object/bndbox") is None:
            files.pass_over([path], "XML files that are not PASCAL VOC's")
            return None
        box_set.use(path)
        match = box_set.index.find(path.stem, files.folders(path))
        return Annotation(
            source=path,
            photo=match.only(PureWindowsPath(tree.findtext("filename", "").strip()).name),
            instances=tuple(read_instances(tree)),
            folders=files.folders(path),
            doubt=match.doubt,
            stated_size=(_side(tree, "height"), _side(tree, "width")),
            model_labelled=tree.findtext("source/annotation") == MODEL_LABELLED,
        )

    annotations = list(filter(None, read_each(files.with_suffix({".xml"}), annotation, box_set.faults)))
    require(annotations or box_set.faults, f"there are no .xml annotations in PASCAL VOC's format in {files.root}")
    for listing in dict.fromkeys([box_set.listing, files]):
        box_set.stated.add_lists_named_for_splits(listing, listing.with_suffix({".txt"}))
    return box_set.dataset(annotations)


def parse_xml(path: Path) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(path.read_bytes().lstrip(b" \t\r\n"))
    except (OSError, ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path}: cannot read the annotation: {error}") from error


def read_instances(tree: ElementTree.Element) -> list[Instance]:
    """An annotation's objects. Their parts are not objects."""
    return list(map(_read_instance, tree.findall("object")))


def _side(tree: ElementTree.Element, tag: str) -> int:
    return round(float(tree.findtext(f"size/{tag}", "").strip() or 0))


def _read_instance(element: ElementTree.Element) -> Instance:
    def text(tag: str, default: str | None = None) -> str:
        if value := element.findtext(tag, "").strip() or default:
            return value
        raise ValueError(f"an object has no <{tag}>")

    box = read_box([text(f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax")])
    difficult, truncated = (text(tag, "0").lower() in ("1", "true") for tag in ("difficult", "truncated"))
    score = float(text("score")) if element.findtext("score", "").strip() else None
    return Instance(text("name"), box, text("pose", "unspecified").lower(), difficult, truncated, score)
