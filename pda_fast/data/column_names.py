"""Normalizes column names, and infers a column's role from its name."""

import re
import unicodedata

LABEL_NAMES = ("label", "labels", "class", "class name", "category")
PATH_NAMES = ("path", "file", "filename", "file name", "filepath", "file path", "image", "image path")

# All patterns match the result of `normalize_words`.
_LABEL_SUFFIXES = (
    r"( (id|idx|index|code|no|nr|num\w*|int|enc\w*|bin\w*|name|true|orig\w*|old|new|fine|coarse))*"
)
# Any name with the word `label` is a label, but `target_speed` and `steps to target` are measurements.
_LABEL_NAME = re.compile(
    r"(.* )?(labels?|lbl)( .*)?|(ground )?truth|gt|y (true|int|code|enc\w*)"
    rf"|((?!.*\b(to|from|of|per) ).* )?target{_LABEL_SUFFIXES}"
)
_CLASS_NAME = re.compile(
    rf"((?!.*\b(to|from|of|per) ).* )?((sub|super)?(class|category)|classes|cls){_LABEL_SUFFIXES}"
)
# The empty alternative is the blank header of a pandas index or of R's row names.
_ID_NAME = re.compile(r"item|index|idx|unnamed \d+( \d+)?|(index )?level \d|(.* )?(ids?|uu?id|guid)|id .*|")
_IMAGE_WORDS = "image|img|photo|picture|file"
_ENTITY_WORDS = (
    f"{_IMAGE_WORDS}|row|record|sample|obs|observation|case|item|subject|patient|participant|respondent|"
    "person|passenger|student|employee|user|customer|client|member|account|order|invoice|ticket|product|"
    "transaction|session|event|cell|specimen|serial|run|trial|doc|document|entry|line|seq|sequence"
)
_ENTITY_NAME = re.compile(
    rf"(.* )?({_ENTITY_WORDS}) ?(id|idx|index|key|name|no|nr|num|number|code)?|(.* )?(key|no|nr|name)|number"
    r"|(?!.*(acid|lipid|paid|fluid|liquid|solid|valid|humid|rapid|oid|grid|hybrid)$).*id"  # Matches `custid`.
)
_COUNTER_NAME = re.compile(r".*(idx|index|number)")


def normalize_column_name(title: str) -> str:
    """Returns the key by which `title` matches: casefolded, with underscores replaced by spaces."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFC", title).casefold()).strip()


def normalize_words(title: str) -> str:
    """Returns "image id" for each of `imageId`, `Image-ID` and `image_id`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", title).casefold()))


def is_id_name(title: str) -> bool:
    """Whether `title` denotes an id regardless of the values, as `patient_id` does."""
    return bool(_ID_NAME.fullmatch(normalize_words(title)))


def is_entity_name(title: str) -> bool:
    """Whether `title` denotes an id if the values are unique, as `patient` and `serial_no` do."""
    return bool(_ENTITY_NAME.fullmatch(normalize_words(title)))


def is_counter_name(title: str) -> bool:
    """Whether `title` has an id suffix. `heat_index` also matches, so callers must check the values."""
    return bool(_COUNTER_NAME.fullmatch(normalize_words(title)))


def is_image_id_name(title: str) -> bool:
    """Whether `title` refers to images or files, as `image_id` does."""
    return bool(re.search(rf"\b({_IMAGE_WORDS}|path)", normalize_words(title)))


def is_label_name(title: str) -> bool:
    """Whether `title` denotes a label, as `label_encoded` and `target` do."""
    return bool(_LABEL_NAME.fullmatch(_remove_digits(title)))


def is_class_name(title: str) -> bool:
    """Whether `title` may denote a label, as `class_code` does, or a feature, as `ticket_class` does."""
    return bool(_CLASS_NAME.fullmatch(_remove_digits(title)))


def _remove_digits(title: str) -> str:
    return " ".join(re.findall(r"[^\W\d]+", normalize_words(title)))
